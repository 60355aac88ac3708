//! The proxy's token file, and the names that its lines are made for.

#![no_main]

use std::collections::BTreeSet;
use std::sync::LazyLock;

use egress_guard_proxy::{Token, Tokens};

static TOKEN: LazyLock<Token> = LazyLock::new(|| Token::new().unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    // A line that is made for a name reads back as exactly that name.
    if let Ok(line) = TOKEN.line(text) {
        assert_eq!(parse_tenants(&line), Ok([text.to_owned()].into()));
    }
    // The fuzzer would seldom find 64 hex digits, so `$` stands for a hash.
    let file = text.replace('$', &"0f".repeat(32));
    let saved_on_windows = format!("\u{feff}{}", file.replace('\n', "\r\n"));
    assert_eq!(
        parse_tenants(&file).ok(),
        parse_tenants(&saved_on_windows).ok()
    );
    for tenant in parse_tenants(&file).unwrap_or_default() {
        assert!(TOKEN.line(&tenant).is_ok());
    }
});

fn parse_tenants(file: &str) -> Result<BTreeSet<String>, String> {
    let tokens = file.parse::<Tokens>().map_err(|error| error.to_string())?;
    Ok(tokens.tenants().map(str::to_owned).collect())
}
