use egress_guard::{Delivery, ErrorKind};
use tokio::net::TcpStream;

use super::daemon::Daemon;
use super::fixture::NginxFixture;
use crate::support::loopback::{ALLOWED_IP, Server};
use crate::support::{Log, assert_error_kind, read_head, write_and_flush};

#[tokio::test]
#[ignore = "needs nginx, dnsmasq and tinyproxy"]
async fn connect_proxy_receives_only_checked_addresses() {
    let fixture = NginxFixture::new("");
    let (proxy, blocked_listener) = (
        Daemon::start_tinyproxy(&fixture.nginx, ""),
        fixture.bind_blocked_listener(),
    );
    let client = fixture
        .client_builder()
        .proxy(format!("http://{}", proxy.address));
    let client = client.build().unwrap();

    let internal_url = format!("https://internal.test:{}/", fixture.nginx.address.port());
    assert_error_kind(client.get(internal_url).send().await, ErrorKind::Blocked);
    let (first, second) = (fixture.get(&client).await, fixture.get(&client).await);
    assert_eq!(first["x-sni"], "a.test");
    assert_eq!(first["x-connection"], second["x-connection"]);

    let log_line = proxy.wait_for_log_line("): CONNECT ");
    assert!(
        log_line.ends_with(&format!("CONNECT {} HTTP/1.1", fixture.nginx.address)),
        "{log_line}"
    );
    blocked_listener.assert_no_connection();
}

#[tokio::test]
#[ignore = "needs nginx, dnsmasq and tinyproxy"]
async fn proxy_credentials_go_only_to_proxy() {
    let fixture = NginxFixture::new("");
    let proxy = Daemon::start_tinyproxy(&fixture.nginx, "BasicAuth operator sesame");
    let client = |credentials| {
        let url = format!("http://{credentials}{}", proxy.address);
        fixture.client_builder().proxy(url).build().unwrap()
    };
    let response = fixture.get(&client("operator:sesame@")).await;
    assert!(!response.contains_key("x-proxy-authorization"));

    for credentials in ["", "operator:barley@"] {
        let result = client(credentials).get(fixture.nginx.url("/")).send().await;
        let error = assert_error_kind(result, ErrorKind::Connect);
        // For a wrong password, some versions of tinyproxy answer 401 in place of 407.
        assert!(error.to_string().contains("proxy answered 40"), "{error}");
        assert!(!format!("{error:?}").contains("barley"));
        assert_eq!(error.delivery(), Delivery::NotSent);
        assert!(!error.is_transient());
    }
}

#[tokio::test]
#[ignore = "needs nginx, dnsmasq and microsocks"]
async fn socks_proxy_receives_only_checked_addresses() {
    let fixture = NginxFixture::new("");
    let (proxy, blocked_listener) = (
        Daemon::start_microsocks("operator", "ses@me"),
        fixture.bind_blocked_listener(),
    );
    let client = |credentials| {
        let url = format!("socks5://{credentials}{}", proxy.address);
        fixture.client_builder().proxy(url).build().unwrap()
    };

    let authenticated = client("operator:ses%40me@");
    let internal_url = format!("https://internal.test:{}/", fixture.nginx.address.port());
    assert_error_kind(
        authenticated.get(internal_url).send().await,
        ErrorKind::Blocked,
    );
    let (first, second) = (
        fixture.get(&authenticated).await,
        fixture.get(&authenticated).await,
    );
    assert_eq!(first["x-sni"], "a.test");
    assert_eq!(first["x-connection"], second["x-connection"]);
    let log_line = proxy.wait_for_log_line("connected to ");
    assert!(
        log_line.ends_with(&fixture.nginx.address.to_string()),
        "{log_line}"
    );
    blocked_listener.assert_no_connection();

    for credentials in ["", "operator:barley@"] {
        let result = client(credentials).get(fixture.nginx.url("/")).send().await;
        let error = assert_error_kind(result, ErrorKind::Connect);
        assert!(error.to_string().contains("other credentials"), "{error}");
        assert!(!error.is_transient());
    }
}

#[tokio::test]
#[ignore = "needs nginx, dnsmasq and tinyproxy"]
async fn trusted_proxy_applies_its_host_rules() {
    let fixture = NginxFixture::new("");
    // tinyproxy would ask the system's resolver, so it passes what it allows to this relay.
    let (nginx, heads) = (fixture.nginx.address, Log::new());
    let log = heads.clone();
    let relay = Server::start_tcp((ALLOWED_IP, 0), move |mut client| {
        let log = log.clone();
        async move {
            log.push(read_head(&mut client).await?);
            #[expect(clippy::disallowed_methods, reason = "a proxy connects")]
            let mut nginx = TcpStream::connect(nginx).await.ok()?;
            write_and_flush(&mut client, b"HTTP/1.0 200 OK\r\n\r\n").await?;
            tokio::io::copy_bidirectional(&mut client, &mut nginx)
                .await
                .ok()
        }
    });
    let relay = relay.await.address;
    let directives = format!("Upstream http {relay}\nFilter \"test-hosts\"\nFilterDefaultDeny Yes");
    let proxy = Daemon::start_tinyproxy(&fixture.nginx, &directives);
    let builder = || {
        fixture
            .client_builder()
            .proxy(format!("http://{}", proxy.address))
    };
    let client = builder().trust_proxy_to_check_addresses().build().unwrap();

    let (first, second) = (fixture.get(&client).await, fixture.get(&client).await);
    assert_eq!(first["x-sni"], "a.test");
    assert_eq!(first["x-connection"], second["x-connection"]);
    assert!(
        heads
            .last()
            .starts_with(&format!("CONNECT a.test:{} ", nginx.port()))
    );

    let get_host = |name| {
        client
            .get(format!("https://{name}:{}/", nginx.port()))
            .send()
    };
    assert_error_kind(get_host("b.test").await, ErrorKind::Tls);
    let error = assert_error_kind(get_host("internal.test").await, ErrorKind::Connect);
    let reason = error.receipt().hops[0].proxy_error.as_ref().unwrap();
    assert!(reason.contains("answered 403"), "{reason}");
    assert!(!error.is_transient());

    // The same rules never match an address, which is why the mode exists.
    let pinned = builder().build().unwrap().get(fixture.nginx.url("/"));
    let error = assert_error_kind(pinned.send().await, ErrorKind::Connect);
    assert!(error.to_string().contains("answered 403"), "{error}");
}
