use egress_guard::Retry;
use serde_json::json;

use crate::support::{create_json_response, create_network};

recipe!("webhooks");

fn create_key(secret: &str) -> Webhook {
    Webhook::from_bytes(secret.into()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn each_attempt_verifies_with_old_and_new_key() {
    let network = create_network();
    network.host("hooks.example", async |_| {
        create_json_response(503, json!({}))
    });
    let client = network.client().build().unwrap();
    let (id, event) = ("msg_1".into(), r#"{"city":"Zürich"}"#.into());
    let keys = [create_key("old"), create_key("new")].into();
    let request = build_webhook_request(&client, "https://hooks.example/", id, event, keys);
    request.retry(Retry::even_if_sent(2)).send().await.unwrap();

    assert_eq!(network.requests().len(), 2);
    for sent in network.requests() {
        assert_eq!(sent.headers()["webhook-id"], "msg_1");
        create_key("old")
            .verify(sent.body(), sent.headers())
            .unwrap();
        create_key("new")
            .verify(sent.body(), sent.headers())
            .unwrap();
        assert!(
            create_key("other")
                .verify(sent.body(), sent.headers())
                .is_err()
        );
        assert!(create_key("new").verify(b"{}", sent.headers()).is_err());
    }
}
