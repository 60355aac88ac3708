//! Compatibility with server behaviour that has broken other clients.

use std::future::poll_fn;
use std::task::Context;

use egress_guard::testing::Network;
use egress_guard::{ErrorKind, Policy};
use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::task::coop;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn nonconforming_response_heads_are_accepted() {
    for head in [
        &b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n"[..],
        b"HTTP/1.1 200 OK\r\ncontent-security-policy: a;\r\n b\r\n",
        b"HTTP/1.1 200 Tr\xe8s bien\r\nx-name: caf\xe9\r\n",
        b"\r\nHTTP/1.1 200 OK\r\nPowered By: php\r\nno colon\r\n",
        b"HTTP/1.1 200\nx-spaced : 1\n",
    ] {
        let client =
            create_fixed_response_network([head, b"content-length: 2\r\n\r\nok"].concat()).client();
        let response = client.build().unwrap().get(URL).send().await.unwrap();
        assert_eq!((response.status().as_u16(), &*response.text()), (200, "ok"));
    }
}

#[tokio::test(start_paused = true)]
async fn only_close_delimited_body_requires_close_notify() {
    let unframed = b"HTTP/1.1 200 OK\r\n\r\nok";
    for framed in [
        OK_RESPONSE.to_vec(),
        [CHUNKED_HEAD, &encode_chunk(b"ok"), &encode_chunk(b"")].concat(),
    ] {
        let client = create_single_response_network(framed)
            .client()
            .build()
            .unwrap();
        assert_eq!(client.get(URL).send().await.unwrap().text(), "ok");
    }

    let network = create_single_response_network(unframed);
    let client = network.client().build().unwrap();
    let error = assert_error_kind(client.get(URL).send().await, ErrorKind::Protocol);
    assert_eq!(error.partial_body(), "ok");

    network.serve_raw(parse_ip(PUBLIC_IP), async |mut stream| {
        read_request(&mut stream).await?;
        write_and_flush(&mut stream, unframed).await?;
        stream.shutdown().await.ok()
    });
    assert_eq!(client.get(URL).send().await.unwrap().text(), "ok");
}

#[tokio::test(start_paused = true)]
async fn user_agent_is_sent_once_and_can_be_replaced() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    let replaced = client
        .get(URL)
        .header("User-Agent", "one")
        .header("user-agent", "two");
    for (request, expected) in [
        (
            client.get(URL),
            concat!("egress-guard/", env!("CARGO_PKG_VERSION")),
        ),
        (replaced, "two"),
    ] {
        request.send().await.unwrap();
        assert!(
            requests
                .last()
                .headers()
                .get_all("user-agent")
                .iter()
                .eq([expected])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn title_case_headers_capitalizes_names() {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), serve_echo);
    let client = network.client().title_case_headers().build().unwrap();
    let response = client
        .get(URL)
        .header("CLIENT-ID", "1")
        .send()
        .await
        .unwrap();
    assert!(
        response
            .text()
            .contains("\r\nHost: a.example\r\nClient-Id: 1\r\n")
    );
}

#[tokio::test(start_paused = true)]
async fn unicode_host_uses_one_ascii_name_everywhere() {
    let network = Network::new();
    let requests = start_mock_server(&network, "xn--bcher-kva.example", respond_ok);
    let policy = Policy::default()
        .allow_hosts(["xn--bcher-kva.example"])
        .unwrap();
    let client = network.client().policy(policy).build().unwrap();
    client
        .get("https://u:p%40ss@bücher.example/")
        .send()
        .await
        .unwrap();
    assert_eq!(requests.last().headers()["host"], "xn--bcher-kva.example");
    assert_eq!(requests.last().headers()["authorization"], "Basic dTpwQHNz");
}

#[tokio::test(start_paused = true)]
async fn nat64_address_of_public_host_is_reachable() {
    let (network, translated) = (Network::new(), parse_ip("64:ff9b::45.9.0.1"));
    network.dns("a.example", [translated, parse_ip(PUBLIC_IP)]);
    network.serve(translated, async |request| respond_ok(&request));
    let response = network
        .client()
        .build()
        .unwrap()
        .get(URL)
        .send()
        .await
        .unwrap();
    assert_eq!(response.receipt().hops[0].peer.unwrap().ip(), translated);
}

/// hyper's connection state is reused across sockets, and must not keep any server's settings.
#[tokio::test(start_paused = true)]
async fn protocol_state_does_not_leak_between_servers() {
    let network = create_fixed_response_network(
        "HTTP/1.0 200 OK\r\nconnection: keep-alive\r\ncontent-length: 2\r\n\r\nok",
    );
    let versions = Log::new();
    let log = versions.clone();
    network.host("b.example", move |request| {
        log.push(request.version());
        async {
            tokio::time::sleep(ms(request.body().len() as u64 * 37 % 50)).await;
            build_response(200, format!("[{}]", request.into_body().escape_ascii()))
        }
    });
    let client = network.client().build().unwrap();

    let mixed = (0..200).map(async |n| {
        let (url, body) = ("https://b.example/", "x".repeat(n));
        let (request, expected) = match n % 5 {
            0 => (client.get(URL), "ok".to_owned()),
            1 => (client.head(url), String::new()),
            2 => (
                client.get(url).header("connection", "close"),
                "[]".to_owned(),
            ),
            _ => (client.post(url).body(body.clone()), format!("[{body}]")),
        };
        tokio::time::sleep(ms(n as u64 / 100 * 20)).await;
        assert_eq!(request.send().await.unwrap().text(), expected);
    });
    join_all(mixed).await;
    assert_eq!(versions.to_vec(), [http::Version::HTTP_11; 160]);
}

/// Requests on one task, as under `join_all`, share its tokio budget. A poll that returns `Pending`
/// because the budget is exhausted must not be treated as a missing response.
#[tokio::test(start_paused = true)]
async fn response_is_read_with_low_task_budget() {
    for header in ["x: y", "connection: close"] {
        for consumed_budget in 0..8 {
            let client = create_fixed_response_network(encode_response(&[header], b"ok"))
                .client()
                .build()
                .unwrap();
            // There are more concurrent requests than cached codecs, so some create their own.
            let requests = (0..200).map(|_| client.post(URL).body("x").send());
            let mut responses = futures_util::stream::iter(requests).buffer_unordered(100);
            let mut next = |cx: &mut Context<'_>| {
                for _ in 0..consumed_budget {
                    let _ = coop::poll_proceed(cx).map(|unit| unit.made_progress());
                }
                responses.poll_next_unpin(cx)
            };
            while let Some(response) = poll_fn(&mut next).await {
                assert_eq!(response.unwrap().text(), "ok");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn accept_headers_are_sent_once_and_can_be_replaced() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    let get_sent_values =
        |name| Vec::from_iter(requests.last().headers().get_all(name).iter().cloned());
    client.get(URL).send().await.unwrap();
    assert!(
        get_sent_values("accept") == ["*/*"] && get_sent_values("accept-encoding") == ["identity"]
    );

    let request = client
        .get(URL)
        .header("accept", "text/html")
        .accept_compression();
    request.send().await.unwrap();
    assert_eq!(get_sent_values("accept"), ["text/html"]);
    assert!(matches!(&get_sent_values("accept-encoding")[..], [only] if only != "identity"));
}

#[tokio::test(start_paused = true)]
async fn repeated_chunked_coding_is_accepted() {
    for lines in ["chunked, chunked", "chunked\r\ntransfer-encoding: Chunked"] {
        let head = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: {lines}\r\n\r\n");
        let network = create_fixed_response_network(
            [head.as_bytes(), &encode_chunk(b"ok"), &encode_chunk(b"")].concat(),
        );
        let response = network.client().build().unwrap().get(URL).send().await;
        assert_eq!(response.unwrap().text(), "ok");
    }
}
