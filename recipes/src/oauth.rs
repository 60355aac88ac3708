use egress_guard::ErrorKind;
use oauth2::basic::{BasicClient, BasicErrorResponseType};
use oauth2::{ClientId, ClientSecret, RequestTokenError, TokenResponse, TokenUrl};
use serde_json::json;

use crate::support::{assert_private_host_blocked, create_json_response, create_network};

recipe!("oauth");

#[tokio::test]
async fn token_request_reaches_only_public_servers() {
    let network = create_network();
    network.host("id.example", async |request| match request.uri().path() {
        "/token" => {
            create_json_response(200, json!({"access_token": "t1", "token_type": "bearer"}))
        }
        _ => create_json_response(400, json!({"error": "invalid_client"})),
    });
    let client = network.client().build().unwrap();
    let token = async |url: &str| {
        let oauth = BasicClient::new(ClientId::new("app".into()))
            .set_client_secret(ClientSecret::new("pw".into()))
            .set_token_uri(TokenUrl::new(url.into()).unwrap());
        let http = |request| send(&client, request);
        let exchange = oauth.exchange_client_credentials();
        exchange.request_async(&http).await
    };

    let granted = token("https://id.example/token").await.unwrap();
    assert_eq!(granted.access_token().secret(), "t1");
    let sent = &network.requests()[0];
    assert_eq!(sent.method(), "POST");
    assert_eq!(sent.headers()["authorization"], "Basic YXBwOnB3");
    assert_eq!(sent.body(), "grant_type=client_credentials");

    let denied = token("https://id.example/other").await.unwrap_err();
    assert!(matches!(denied, RequestTokenError::ServerResponse(answer)
        if *answer.error() == BasicErrorResponseType::InvalidClient));

    let blocked = token("https://private.example/token").await.unwrap_err();
    assert!(matches!(blocked, RequestTokenError::Request(error)
        if error.kind() == ErrorKind::Blocked));
    assert_private_host_blocked(&network);
}
