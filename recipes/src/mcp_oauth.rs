use egress_guard::testing::Network;
use serde_json::json;

use crate::oauth::send;
use crate::support::{assert_private_host_blocked, create_json_response, create_network};

recipe!("mcp_oauth");

const SERVER: &str = "https://mcp.example/mcp";
const CALLBACK: &str = "https://app.example/callback";

/// An MCP server whose metadata names `issuer`, and an `id.example` that registers at `registry`.
async fn create_fixture(
    issuer: &'static str,
    registry: &'static str,
) -> (Network, AuthorizationManager) {
    let network = create_network();
    network.host("mcp.example", move |request| async move {
        match request.uri().path() {
            "/.well-known/oauth-protected-resource/mcp" => create_json_response(
                200,
                json!({"resource": SERVER, "authorization_servers": [issuer]}),
            ),
            _ => create_json_response(404, json!({})),
        }
    });
    network.host("id.example", move |request| async move {
        let metadata = json!({
            "issuer": issuer,
            "authorization_endpoint": "https://id.example/authorize",
            "token_endpoint": "https://id.example/token",
            "registration_endpoint": registry,
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
        });
        match request.uri().path() {
            "/.well-known/oauth-authorization-server" => create_json_response(200, metadata),
            "/register" => {
                create_json_response(201, json!({"client_id": "c1", "redirect_uris": [CALLBACK]}))
            }
            _ => create_json_response(404, json!({})),
        }
    });
    let client = network.client().build().unwrap();
    (
        network,
        create_authorization_manager(client, SERVER).await.unwrap(),
    )
}

async fn register(mut manager: AuthorizationManager) -> Result<String, AuthError> {
    manager.set_metadata(manager.resolve_metadata().await?.metadata);
    let registered = manager.register_client("app", CALLBACK, &[]).await?;
    Ok(registered.client_id)
}

#[tokio::test]
async fn discovery_and_registration_succeed() {
    let (_, manager) = create_fixture("https://id.example", "https://id.example/register").await;
    assert_eq!(register(manager).await.unwrap(), "c1");
}

#[tokio::test]
async fn private_issuer_is_blocked() {
    let (network, manager) =
        create_fixture("https://private.example", "https://id.example/register").await;
    register(manager).await.unwrap_err();
    assert_private_host_blocked(&network);
}

#[tokio::test]
async fn private_registration_endpoint_is_blocked() {
    let (network, manager) =
        create_fixture("https://id.example", "https://private.example/register").await;
    register(manager).await.unwrap_err();
    assert_private_host_blocked(&network);
}
