//! Resumption over time, with handshakes in memory and a clock that the test sets.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::SupportedProtocolVersion as Version;
#[cfg(feature = "aws-lc-rs")]
use rustls::crypto::aws_lc_rs::Ticketer;
#[cfg(not(feature = "aws-lc-rs"))]
use rustls::crypto::ring::Ticketer;
use rustls::time_provider::TimeProvider;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConnection, Connection, HandshakeKind, ServerConfig, ServerConnection};

use super::*;

#[test]
fn resumption_ends_at_leaf_or_intermediate_expiry() {
    for version in [&TLS12, &TLS13] {
        for (leaf, intermediate) in [(HOUR, YEAR), (YEAR, HOUR)] {
            let fixture = Fixture::new(version, leaf, intermediate);
            assert_eq!(fixture.connect("a", 0), "full");
            assert_eq!(fixture.connect("a", 1), "resumed");
            assert_eq!(fixture.connect("a", HOUR - 1), "resumed");
            assert!(fixture.connect("a", HOUR + 1).contains("has expired"));
        }
    }
}

#[test]
fn renewed_tickets_expire_24_hours_after_full_handshake() {
    for version in [&TLS12, &TLS13] {
        let fixture = Fixture::new(version, YEAR, YEAR);
        let full = (0..60).filter(|hour| fixture.connect("a", hour * HOUR) != "resumed");
        assert_eq!(full.collect::<Vec<_>>(), [0, 24, 48]);
    }
}

#[test]
fn new_hosts_do_not_evict_resumed_host() {
    for (version, connection_count) in [(&TLS12, 1), (&TLS13, 1), (&TLS13, 2)] {
        let fixture = Fixture::new(version, YEAR, YEAR);
        let fill_cache = |name: &str, time| {
            for index in 0..40 * connection_count {
                fixture.connect(&format!("{name}{}", index / connection_count), time);
                assert!(fixture.cache.size_bytes() <= CACHE_BYTES);
            }
        };
        for host in ["frequent", "frequent", "once"] {
            fixture.connect(host, 0);
        }
        fill_cache("x", 0);
        assert_eq!(fixture.connect("frequent", 0), "resumed");
        assert_eq!(fixture.connect("once", 0), "full");
        assert_eq!(fixture.connect("once", 0), "resumed");

        // A host that is no longer used loses its protection from eviction.
        fill_cache("y", HOUR + 1);
        assert_eq!(fixture.connect("frequent", HOUR + 1), "full");
    }
}

/// A client, and a server for `*.example.test`. Times are in seconds from the start of 2030.
struct Fixture {
    tls: TlsConfig,
    cache: Arc<SessionCache>,
    clock: Arc<MockClock>,
    server: Arc<ServerConfig>,
}

impl Fixture {
    fn new(version: &'static Version, leaf_expiry: u64, intermediate_expiry: u64) -> Self {
        let root = create_ca_params("root", YEAR);
        let root = CertifiedIssuer::self_signed(root, generate_key()).unwrap();
        let intermediate = create_ca_params("intermediate", intermediate_expiry);
        let intermediate = CertifiedIssuer::signed_by(intermediate, generate_key(), &root).unwrap();
        let key = generate_key();
        let leaf = create_params("*.example.test", leaf_expiry).signed_by(&key, &intermediate);
        let chain = vec![leaf.unwrap().into(), intermediate.der().clone()];
        let provider = create_default_provider().unwrap();
        let mut server = ServerConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key.into())
            .unwrap();
        server.ticketer = Ticketer::new().unwrap();

        let clock = Arc::new(MockClock::default());
        let builder = TlsConfig::builder().add_roots_pem(root.pem());
        let mut tls = builder.build().unwrap();
        Arc::make_mut(&mut tls.config).time_provider = clock.clone();
        Self {
            tls,
            cache: Arc::new(SessionCache::with_max_bytes(CACHE_BYTES)),
            clock,
            server: Arc::new(server),
        }
    }

    /// Returns "full", "resumed" or the error's message.
    fn connect(&self, host: &str, time: u64) -> String {
        self.clock.0.store(time, Relaxed);
        let name = ServerName::try_from(format!("{host}.example.test")).unwrap();
        let received = Arc::new(AtomicUsize::new(2000));
        let config =
            (self.tls).build_connection_config(name.clone(), &[], self.cache.clone(), received);
        let mut client = Connection::from(ClientConnection::new(config, name).unwrap());
        let mut server = Connection::from(ServerConnection::new(self.server.clone()).unwrap());
        for _ in 0..3 {
            transfer_records(&mut client, &mut server).unwrap();
            if let Err(error) = transfer_records(&mut server, &mut client) {
                let fault = TlsError::from_io_error(&std::io::Error::other(error));
                return fault.unwrap().to_string();
            }
        }
        assert!(!client.is_handshaking());
        let resumed = client.handshake_kind() == Some(HandshakeKind::Resumed);
        if resumed { "resumed" } else { "full" }.to_owned()
    }
}

fn transfer_records(from: &mut Connection, to: &mut Connection) -> Result<(), rustls::Error> {
    let mut bytes = Vec::new();
    while from.wants_write() {
        from.write_tls(&mut bytes).unwrap();
    }
    let mut unread = bytes.as_slice();
    while !unread.is_empty() {
        to.read_tls(&mut unread).unwrap();
        to.process_new_packets()?;
    }
    Ok(())
}

#[derive(Debug, Default)]
struct MockClock(AtomicU64);

impl TimeProvider for MockClock {
    fn current_time(&self) -> Option<UnixTime> {
        let seconds = START_TIME + self.0.load(Relaxed);
        Some(UnixTime::since_unix_epoch(Duration::from_secs(seconds)))
    }
}

fn create_ca_params(name: &str, expiry: u64) -> CertificateParams {
    let mut params = create_params(name, expiry);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

fn create_params(name: &str, expiry: u64) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(START_TIME + expiry);
    params
}

fn generate_key() -> KeyPair {
    KeyPair::generate().unwrap()
}

const START_TIME: u64 = 1_893_456_000;
const HOUR: u64 = 3600;
const YEAR: u64 = 365 * 24 * HOUR;
/// Capacity for about twenty hosts.
const CACHE_BYTES: usize = 100_000;
