//! A header verifies only if it contains the valid signature.

#![no_main]

use std::time::{Duration, UNIX_EPOCH};

use egress_guard::agent::deepblocker::SigningKey;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let key = SigningKey::new(&"5a".repeat(32)).unwrap();
    let now = UNIX_EPOCH + Duration::from_secs(1000);
    let valid_header = key.sign("/", text.as_bytes(), now);
    let verify = |header: &str| key.verify(header, "/", text.as_bytes(), now);

    // The text is also the body, so it cannot hold its own signature.
    assert!(verify(text).is_err());
    assert_eq!(verify(&format!("{text},{valid_header}")), Ok(()));
    let overrides = |part: &str| part.starts_with("t=") || part.starts_with("v1=");
    assert!(verify(&format!("{valid_header},{text}")).is_ok() || text.split(',').any(overrides));
});
