//! An application that chose ring before it added egress-guard.

use std::error::Error;

use egress_guard::agent::deepblocker::{Agent, SigningKey};
use egress_guard::http::Response;
use egress_guard::testing::Network;
use rustls::ClientConfig;
use rustls::crypto::CryptoProvider;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let network = Network::new();
    network.host("agent.example", async |_| {
        Response::new(r#"{"reply":"Hi"}"#)
    });
    let client = network.client().build()?;
    let key = SigningKey::new(&"0123456789abcdef".repeat(4))?;
    let agent = Agent::new(&client, "https://agent.example/", key)?;
    assert_eq!(agent.send("c1", "Hello").await?.text, "Hi");
    assert!(CryptoProvider::get_default().is_none());

    // This panics if any dependency has turned on a second provider in rustls.
    #[allow(deprecated, reason = "many applications still call it")]
    let _application_tls = ClientConfig::builder();
    println!("sent a signed request over TLS, and rustls still has one provider");
    Ok(())
}
