//! Self-signed certificates, and keys and certificates as OpenSSL makes and serves them.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use egress_guard::{ErrorKind, TlsConfig};
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, GeneralSubtree, NameConstraints};
use rustls::ServerConfig;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};

use crate::support::loopback::{LoopbackFixture, Server};
use crate::support::pki::LeafCertificate;
use crate::support::*;

#[tokio::test]
async fn added_self_signed_certificate_is_validated() {
    let year = |year| rcgen::date_time_ymd(year, 1, 1);
    let create_named_leaf =
        |common_name, names| LeafCertificate::self_signed(common_name, names, |_| {});
    let create_leaf_for = |purpose| create_leaf(|leaf| leaf.extended_key_usages = vec![purpose]);
    let constrained = Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName("b.test".into())],
        excluded_subtrees: Vec::new(),
    });
    for (leaf, expected) in [
        (create_leaf(|_| {}), "ok"),
        (create_leaf(|leaf| leaf.is_ca = rcgen::IsCa::NoCa), "ok"),
        (
            create_leaf(|leaf| leaf.is_ca = rcgen::IsCa::ExplicitNoCa),
            "ok",
        ),
        (create_leaf_for(ExtendedKeyUsagePurpose::ServerAuth), "ok"),
        (create_named_leaf("A.test", &[]), "ok"),
        (create_named_leaf("b.test", &[]), "has no subjectAltName"),
        (create_named_leaf("a.test", &["b.test"]), "for another name"),
        (
            create_leaf(|leaf| leaf.not_after = year(2020)),
            "has expired",
        ),
        (
            create_leaf(|leaf| leaf.not_before = year(3000)),
            "not valid yet",
        ),
        (
            create_leaf_for(ExtendedKeyUsagePurpose::ClientAuth),
            "not for servers",
        ),
        (
            create_leaf(|leaf| leaf.name_constraints = constrained),
            "is not valid",
        ),
    ] {
        let message = fetch_with_root(
            &leaf.chain,
            &start_server(leaf.to_server_config()).await.url(),
        )
        .await;
        assert!(message.contains(expected), "{expected}: {message}");
    }
}

#[tokio::test]
async fn added_certificate_requires_exact_match_and_private_key() {
    let (added, other) = (create_leaf(|_| {}), create_leaf(|_| {}));
    assert_ne!(
        fetch_with_root(
            &added.chain,
            &start_server(other.to_server_config()).await.url()
        )
        .await,
        "ok"
    );

    let provider = added.to_server_config().crypto_provider().clone();
    for version in [&TLS12, &TLS13] {
        for (key_owner, is_accepted) in [(&added, true), (&other, false)] {
            let key = PrivateKeyDer::from_pem_slice(key_owner.key.as_bytes()).unwrap();
            let key = provider.key_provider.load_private_key(key).unwrap();
            let presented = SingleCertAndKey::from(CertifiedKey::new(added.certificates(), key));
            let config = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&[version])
                .unwrap()
                .with_no_client_auth()
                .with_cert_resolver(Arc::new(presented));
            let message = fetch_with_root(&added.chain, &start_server(config).await.url()).await;
            assert_eq!(message == "ok", is_accepted, "{message}");
        }
    }
}

#[tokio::test]
async fn default_openssl_certificate_is_accepted() {
    let server = OpenSslServer::start("plain", "rsa:2048", "");
    assert_eq!(
        fetch_with_root(&server.certificate, &server.url).await,
        "ok"
    );
}

#[cfg(feature = "aws-lc-rs")]
#[tokio::test]
async fn p521_key_works_with_any_key_exchange_group() {
    for options in ["-tls1_2", "-tls1_2 -groups P-521", "-tls1_3 -groups P-521"] {
        let server = OpenSslServer::start("p521", "ec -pkeyopt ec_paramgen_curve:P-521", options);
        assert_eq!(
            fetch_with_root(&server.certificate, &server.url).await,
            "ok",
            "{options}"
        );
    }
}

#[tokio::test]
async fn version_1_certificate_error_names_missing_san() {
    let key = format!("rsa:2048 -config /dev/null {}", get_version_1_flag());
    let server = OpenSslServer::start("version-1", &key, "");
    let message = fetch_with_root(&server.certificate, &server.url).await;
    assert!(message.contains("has no subjectAltName"), "{message}");
}

#[tokio::test]
async fn only_ca_root_can_issue_certificates() {
    let (ca, not_ca) = (
        "-addext basicConstraints=CA:TRUE",
        "-addext basicConstraints=CA:FALSE",
    );
    let (cert_sign, no_cert_sign) = (
        "-addext keyUsage=keyCertSign",
        "-addext keyUsage=digitalSignature",
    );
    let cases = [
        (ca.to_owned(), true),
        (format!("{ca} {cert_sign}"), true),
        (cert_sign.to_owned(), true),
        (get_version_1_flag().to_owned(), true),
        (not_ca.to_owned(), false),
        (format!("{not_ca} {cert_sign}"), false),
        (format!("{ca} {no_cert_sign}"), false),
        ("-addext subjectAltName=DNS:b.test".to_owned(), false),
        // A basicConstraints value that is not a SEQUENCE.
        (
            format!("-addext basicConstraints=DER:0500 {cert_sign}"),
            false,
        ),
    ];
    let directory = create_directory("roots");
    let read_file = |name: String| std::fs::read_to_string(directory.join(name)).unwrap();

    // `add_system_roots` reads `SSL_CERT_FILE`, so the assertions run in a child process.
    if !process::is_child_process() {
        let request =
            "req -x509 -config /dev/null -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
        let leaf = "-subj /CN=a.test -addext subjectAltName=DNS:a.test";
        let mut bundle = String::new();
        for (index, (options, _)) in cases.iter().enumerate() {
            let root = format!("root{index}");
            run_openssl(
                &directory,
                &format!("{request} -subj /CN={root} -out {root} -keyout {root}.key {options}"),
            );
            let files =
                format!("-CA {root} -CAkey {root}.key -out leaf{index} -keyout leaf{index}.key");
            run_openssl(&directory, &format!("{request} {leaf} {files}"));
            bundle += &read_file(root);
        }
        let bundle_path = directory.join("bundle");
        std::fs::write(&bundle_path, bundle).unwrap();
        let variables = [("SSL_CERT_FILE", bundle_path.to_str().unwrap())];
        return process::rerun_test_in_child_process(&variables).await;
    }

    let loopback = LoopbackFixture::new().await;
    for (index, (options, is_ca)) in cases.into_iter().enumerate() {
        let leaf = LeafCertificate {
            chain: read_file(format!("leaf{index}")),
            key: read_file(format!("leaf{index}.key")),
        };
        let server = start_server(leaf.to_server_config()).await;
        let pem = read_file(format!("root{index}"));
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        for builder in [
            TlsConfig::builder().add_roots_pem(&pem),
            TlsConfig::builder().add_root_der(der),
            TlsConfig::builder().add_system_roots(),
        ] {
            let tls = builder.without_bundled_roots().build().unwrap();
            let client = loopback.client_builder().tls(tls).build().unwrap();
            match client.get(server.url()).send().await {
                Ok(_) => assert!(is_ca, "{options}"),
                Err(error) => assert!(
                    !is_ca && error.to_string().contains("unknown issuer"),
                    "{options}: {error}"
                ),
            }
        }
    }
}

fn create_leaf(configure: impl FnOnce(&mut CertificateParams)) -> LeafCertificate {
    LeafCertificate::self_signed("own", &["a.test"], configure)
}

async fn start_server(config: ServerConfig) -> Server {
    Server::start_tls(config, |stream| {
        serve_fixed_response(stream, OK_RESPONSE.into())
    })
    .await
}

/// Returns "ok" or the message of a TLS error.
async fn fetch_with_root(root: &str, url: &str) -> String {
    let loopback = LoopbackFixture::new().await;
    let tls = TlsConfig::builder().without_bundled_roots();
    let tls = tls.add_roots_pem(root).build().unwrap();
    let client = loopback.client_builder().tls(tls).build().unwrap();
    match client.get(url).send().await {
        Ok(_) => "ok".to_owned(),
        failed => assert_error_kind(failed, ErrorKind::Tls).to_string(),
    }
}

/// With no configuration file, `openssl req` makes a version 1 certificate. From OpenSSL 3.2, it
/// also needs this flag.
fn get_version_1_flag() -> &'static str {
    let help = Command::new("openssl")
        .args(["req", "-help"])
        .output()
        .unwrap();
    let has_flag =
        String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("-x509v1");
    if has_flag { "-x509v1" } else { "" }
}

fn create_directory(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("openssl-{name}"));
    std::fs::create_dir_all(&directory).unwrap();
    directory
}

fn create_openssl_command(directory: &Path, arguments: &str) -> Command {
    let mut command = Command::new("openssl");
    command.args(arguments.split_whitespace());
    command.current_dir(directory);
    command
}

fn run_openssl(directory: &Path, arguments: &str) {
    let output = create_openssl_command(directory, arguments).output();
    let output = output.expect("openssl is installed");
    assert!(output.status.success(), "{output:?}");
}

/// `openssl s_server` on loopback, with a certificate from `openssl req -x509 -subj /CN=a.test`.
struct OpenSslServer {
    child: Child,
    certificate: String,
    url: String,
}

impl OpenSslServer {
    fn start(name: &str, key: &str, options: &str) -> Self {
        let directory = create_directory(name);
        let arguments =
            format!("req -x509 -subj /CN=a.test -nodes -keyout key -out crt -newkey {key}");
        run_openssl(&directory, &arguments);

        let arguments = format!("s_server -accept 127.0.0.1:0 -www -cert crt -key key {options}");
        let mut server = Self {
            child: create_openssl_command(&directory, &arguments)
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
            certificate: std::fs::read_to_string(directory.join("crt")).unwrap(),
            url: String::new(),
        };
        let port = BufReader::new(server.child.stdout.as_mut().unwrap())
            .lines()
            .find_map(|line| Some(line.unwrap().strip_prefix("ACCEPT 127.0.0.1:")?.to_owned()));
        server.url = format!("https://a.test:{}/", port.unwrap());
        server
    }
}

impl Drop for OpenSslServer {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
