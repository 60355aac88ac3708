//! The shared client, the servers and the DNS records of the soak test.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use egress_guard::Client;
use hickory_proto::rr::RecordType;
use tokio_rustls::TlsAcceptor;

use crate::plan::{
    HOST_COUNT, PORT_COUNT, RequestPlan, TIMEOUT, UNSTABLE_HOST_COUNT, create_seeded_rng,
    format_host_name, is_http2_host,
};
use crate::recorder::EventRecorder;
use crate::runtimes::ServerThread;
use crate::server::RestartableServer;
use crate::support::loopback::{ALLOWED_IP, BLOCKED_IP, BlockedListener, LoopbackFixture, Server};
use crate::support::nameserver::Answer;
use crate::support::{Log, secs};
use crate::{caller, process, runtimes};

pub struct SoakFixture {
    pub client: Client,
    loopback: LoopbackFixture,
    _nameserver: ServerThread,
    /// For each port, a server on each allowed address.
    servers: Vec<[Arc<RestartableServer>; 2]>,
    pub blocked_listeners: Vec<BlockedListener>,
    pub recorder: Arc<EventRecorder>,
    next_id: AtomicUsize,
    pub memory_samples: Log<f64>,
}

impl SoakFixture {
    pub async fn new(request_count: usize) -> Self {
        // The nameserver is a single task. It gets its own thread, so that callers cannot delay it.
        let (loopback, nameserver) = ServerThread::start(LoopbackFixture::new()).await;
        let recorder = Arc::new(EventRecorder::new(request_count));
        for host_index in 0..HOST_COUNT {
            let ttl = if host_index < UNSTABLE_HOST_COUNT {
                0
            } else {
                10
            };
            loopback
                .dns
                .set_addresses(&format_host_name(host_index), &[ALLOWED_IP], ttl);
        }

        let mut config = loopback
            .authority
            .issue_leaf(&["*.soak.test"])
            .to_server_config();
        config.ticketer = crate::support::pki::backend::Ticketer::new().unwrap();
        let (mut servers, mut blocked_listeners) = (Vec::new(), Vec::new());
        for index in 0..PORT_COUNT {
            let mut config = config.clone();
            if is_http2_host(index) {
                config.alpn_protocols = vec![b"h2".into()];
            }
            let tls = TlsAcceptor::from(Arc::new(config));
            let start = |ip, port| {
                RestartableServer::start(SocketAddr::new(ip, port), tls.clone(), recorder.clone())
            };
            let first = start(ALLOWED_IP, 0);
            let (address, accepted) = (first.address, Log::new());
            servers.push([first, start(SECOND_ALLOWED_IP, address.port())]);
            blocked_listeners.push(Server { address, accepted }.bind_blocked_listener());
        }

        let client = loopback
            .client_builder()
            .policy(LoopbackFixture::create_policy().allow(SECOND_ALLOWED_IP.into()))
            .offer_http2()
            .timeout(TIMEOUT)
            .max_in_flight(runtimes::CALLER_COUNT - 16)
            .max_in_flight_per_tenant(8)
            .max_in_flight_per_origin(4)
            .max_queued(16)
            .dns_capacity(DNS_CAPACITY)
            .pool_max_idle(MAX_IDLE_CONNECTIONS)
            .pool_idle_timeout(POOL_IDLE_TIMEOUT)
            .observer(caller::record_receipt);
        Self {
            client: client.build().unwrap(),
            loopback,
            _nameserver: nameserver,
            servers,
            blocked_listeners,
            recorder,
            next_id: 0.into(),
            memory_samples: Log::new(),
        }
    }

    /// Sends the next request, unless the run has finished.
    pub async fn send_next_request(&self, runtime: &'static str) {
        let (id, request_count) = (
            self.next_id.fetch_add(1, Relaxed),
            self.recorder.request_count(),
        );
        if id >= request_count {
            return;
        }
        if id.is_multiple_of(DNS_CHANGE_INTERVAL) {
            self.change_dns_record(id);
        }
        if id % RESTART_INTERVAL == RESTART_INTERVAL / 2 {
            let servers = self.servers.as_flattened();
            servers[id / RESTART_INTERVAL % servers.len()]
                .restart
                .notify_one();
        }
        if (id + 1).is_multiple_of(request_count / MEMORY_SAMPLE_COUNT) {
            self.memory_samples.push(self.read_resident_mib());
        }

        let plan = RequestPlan::for_id(id);
        let port = self.servers[plan.host_index % PORT_COUNT][0].address.port();
        self.recorder.record_event("runtime", runtime);
        caller::send_and_verify(&self.client, &plan, port, &self.recorder).await;
    }

    pub fn is_finished(&self) -> bool {
        self.next_id.load(Relaxed) >= self.recorder.request_count()
    }

    pub fn stop(&self) {
        self.next_id
            .fetch_max(self.recorder.request_count(), Relaxed);
    }

    fn change_dns_record(&self, id: usize) {
        let mut rng = create_seeded_rng("dns", id);
        let name = format_host_name(rng.usize(..UNSTABLE_HOST_COUNT));
        let address_answer = |addresses: &[IpAddr]| Answer::Addresses(addresses.to_vec(), 0);
        let (change, answer) = match rng.u8(..20) {
            0 => ("no response", Answer::NoResponse),
            1 => ("server failure", Answer::ServerFailure),
            2 => ("no address", address_answer(&[])),
            3..6 => ("blocked", address_answer(&[BLOCKED_IP])),
            6..8 => (
                "allowed and blocked",
                address_answer(&[ALLOWED_IP, BLOCKED_IP]),
            ),
            8..10 => (
                "both allowed",
                address_answer(&[SECOND_ALLOWED_IP, ALLOWED_IP]),
            ),
            10..15 => ("second allowed", address_answer(&[SECOND_ALLOWED_IP])),
            _ => ("first allowed", address_answer(&[ALLOWED_IP])),
        };
        self.loopback.dns.set_answer(&name, RecordType::A, answer);
        self.recorder.record_event("dns changed to", change);
    }

    /// Returns the resident size of the process, including the servers and excluding the
    /// nameserver's query log, which grows by design.
    fn read_resident_mib(&self) -> f64 {
        /// A log entry, and the allocation for its name.
        const QUESTION_BYTES: usize = size_of::<(String, RecordType)>() + 32;
        let log = self.loopback.dns.queries.len() * QUESTION_BYTES;
        (process::read_resident_bytes() - log) as f64 / f64::from(1 << 20)
    }
}

pub const MAX_IDLE_CONNECTIONS: usize = 2_048;
/// Short, so that idle connections expire soon after the run.
const POOL_IDLE_TIMEOUT: Duration = secs(4);
/// A second allowed address, for DNS records to change to.
const SECOND_ALLOWED_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 3));
/// Every tenant has unanswered queries here, and the default is sized for eight such tenants.
const DNS_CAPACITY: usize = 1_500;
const DNS_CHANGE_INTERVAL: usize = 100;
const RESTART_INTERVAL: usize = 20_000;
const MEMORY_SAMPLE_COUNT: usize = 10;
