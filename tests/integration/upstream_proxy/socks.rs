use egress_guard::{Delivery, ErrorKind, Phase};
use tokio::io::AsyncReadExt;

use super::mock::{MockProxy, SOCKS_SUCCESS, create_fixed_reply_proxy, create_http_policy};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn proxy_receives_credentials_and_checked_address() {
    let MockProxy { network, targets } = MockProxy::new();
    network.dns("six.example", [parse_ip("2a00::1")]);
    let url = format!(" SOCKS5://u%3Ax:p%40ss@{PRIVATE_IP}/\n");
    let client = network
        .client()
        .policy(create_http_policy())
        .proxy(url)
        .build()
        .unwrap();

    for reused in [false, true] {
        let response = client.get("http://a.example").send().await.unwrap();
        let (hop, peer) = (
            &response.receipt().hops[0],
            (parse_ip(PUBLIC_IP), 80).into(),
        );
        assert_eq!((hop.peer, hop.reused), (Some(peer), reused));
        assert!(!hop.proxy_chooses_address);
    }
    client.get("http://six.example:81").send().await.unwrap();
    network.dns("a.example", [parse_ip(PRIVATE_IP)]);
    let rebound_result = client.get("http://a.example").send().await;
    assert_error_kind(rebound_result, ErrorKind::Blocked);

    let first = format!("{PUBLIC_IP}:80");
    assert_eq!(
        targets.to_vec(),
        ["u:x p@ss", &first, "u:x p@ss", "[2a00::1]:81"]
    );
    assert_eq!(network.dials(), [(parse_ip(PRIVATE_IP), 1080).into(); 2]);
}

#[tokio::test(start_paused = true)]
async fn bytes_after_socks_reply_belong_to_target() {
    let network = create_fixed_reply_proxy(&[SOCKS_SUCCESS, b"!"].concat());
    let client = network.client().proxy(format!("socks5://{PRIVATE_IP}:80"));
    let connector = client.build().unwrap().connector().without_tls();
    let mut connection = connector.connect("https://a.example").await.unwrap();
    assert_eq!(connection.read_u8().await.unwrap(), b'!');
    assert!(!connection.proxy_chose_address());
    assert_eq!(network.dials(), [(parse_ip(PRIVATE_IP), 80).into()]);
}

#[tokio::test(start_paused = true)]
async fn proxy_refusal_stall_or_invalid_reply_gives_typed_error() {
    let cases: [(&[u8], _, _); 10] = [
        (b"\x05\xff", "other credentials", false),
        (b"\x05\x02\x01\x01", "other credentials", false),
        (b"\x05\0\x05\x02\0\x01", "does not allow", false),
        (b"\x05\0\x05\x08\0\x01", "does not allow", false),
        (b"\x05\0\x05\x01\0\x01", "could not reach", true),
        (b"\x05\0\x05\x05\0\x01", "could not reach", true),
        (b"\x05\x01", "no valid answer", true),
        (b"HTTP/1.1 400 s3cret\r\n\r\n", "no valid answer", true),
        (b"\x05\0\x05\0\0\x03\xffs3cret", "while connecting", true),
        (b"", "while connecting", true),
    ];
    for (proxy_reply, expected_message, is_transient) in cases {
        let network = create_fixed_reply_proxy(proxy_reply);
        network.dns("proxy.internal", [parse_ip(PRIVATE_IP)]);
        let client = network.client().proxy("socks5://u:s3cret@proxy.internal");
        let result = client.build().unwrap().post("https://a.example").send();
        let error = result.await.unwrap_err();
        assert!(error.to_string().contains(expected_message), "{error}");
        assert_eq!(error.is_transient(), is_transient, "{error}");
        let progress = (error.phase(), error.delivery());
        assert_eq!(progress, (Phase::Connect, Delivery::NotSent));
        let output = format!("{error} {error:?} {:?}", error.receipt());
        assert!(!output.contains("s3cret") && !output.contains("proxy.internal"));
    }
}
