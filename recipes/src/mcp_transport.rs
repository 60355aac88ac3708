use egress_guard::Bytes;
use egress_guard::http::{Request, Response};
use rmcp::ServiceExt;
use serde_json::{Value, json};

use crate::support::{assert_private_host_blocked, create_json_response, create_network};

recipe!("mcp_transport");

/// Answers `initialize` with JSON, and `tools/list` with a stream of events.
async fn handle_request(request: Request<Bytes>) -> Response<String> {
    let response = Response::builder().header("mcp-session-id", "s1");
    let Ok(call) = serde_json::from_slice::<Value>(request.body()) else {
        return response.status(405).body(String::new()).unwrap();
    };
    let answer = |result| json!({"jsonrpc": "2.0", "id": call["id"], "result": result});
    match call["method"].as_str() {
        Some("initialize") => {
            let result = json!({
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "test", "version": "1"},
            });
            let response = response.header("content-type", "application/json");
            response.body(answer(result).to_string())
        }
        Some("tools/list") => {
            let result = json!({"tools": [{"name": "add", "inputSchema": {"type": "object"}}]});
            let response = response.header("content-type", "text/event-stream");
            response.body(format!("data: {}\n\n", answer(result)))
        }
        _ => response.status(202).body(String::new()),
    }
    .unwrap()
}

#[tokio::test]
async fn session_lists_tools_and_closes() {
    let network = create_network();
    network.host("mcp.example", handle_request);
    let transport = create_transport(network.client().build().unwrap(), "https://mcp.example/");
    let session = ().serve(transport).await.unwrap();
    assert_eq!(session.list_all_tools().await.unwrap()[0].name, "add");
    session.cancel().await.unwrap();

    let requests = network.requests();
    assert!(requests.iter().any(|request| request.method() == "DELETE"));
    for request in &requests[1..] {
        assert_eq!(request.headers()["mcp-session-id"], "s1");
    }
}

#[tokio::test]
async fn get_stream_sends_headers_and_returns_auth_challenge() {
    let network = create_network();
    network.host("mcp.example", async |_| {
        let mut response = create_json_response(401, json!({}));
        let challenge = HeaderValue::from_static("Bearer realm=mcp");
        response.headers_mut().insert("www-authenticate", challenge);
        response
    });
    let mcp = GuardedMcp(network.client().build().unwrap());
    let (url, event, token) = ("https://mcp.example/".into(), "7".into(), "t1".into());
    let stream_future = mcp.get_stream(url, None, Some(event), Some(token), Headers::new());
    let failure = stream_future.await.err().unwrap();
    assert_eq!(failure.auth_challenge(), Some("Bearer realm=mcp"));
    let sent = &network.requests()[0];
    assert_eq!(sent.headers()["authorization"], "Bearer t1");
    assert_eq!(sent.headers()["last-event-id"], "7");
}

#[tokio::test]
async fn private_server_is_blocked() {
    let network = create_network();
    let transport = create_transport(
        network.client().build().unwrap(),
        "https://private.example/",
    );
    assert!(().serve(transport).await.is_err());
    assert_private_host_blocked(&network);
}
