//! Here reqwest has rustls, and no provider to give it. The feature `two-providers` leaves rustls
//! with two to choose from.

use std::time::Duration;

use egress_guard::middleware;
use rustls::crypto::CryptoProvider;

use crate::support::{BlockedListener, create_network};

#[test]
#[should_panic = "provider"]
fn plain_reqwest_client_panics_without_provider() {
    reqwest::Client::new();
}

#[tokio::test]
async fn middleware_installs_no_provider_and_inner_client_cannot_connect() {
    let http = middleware::client(create_network().client().build().unwrap()).unwrap();
    assert!(CryptoProvider::get_default().is_none());

    let listener = BlockedListener::new();
    for scheme in ["http", "https"] {
        let request = http.as_ref().get(listener.url(scheme));
        let result = request.timeout(Duration::from_secs(5)).send().await;
        listener.assert_no_connection();
        assert!(result.unwrap_err().is_connect());
    }
}
