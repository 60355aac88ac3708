//! A reply path, then on the next line a JSON body.

#![no_main]

use egress_guard::agent::colvo::ReplyPath;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (path, body) = text
        .split_once('\n')
        .unwrap_or((text, r#"[{"a":[1,[2]],"0":3}]"#));
    let Ok(path) = path.parse::<ReplyPath>() else {
        return;
    };
    assert_eq!(path.to_string().parse().as_ref(), Ok(&path));
    if let Ok(json) = serde_json::from_str(body) {
        assert_ne!(
            path.find(&json),
            Some(&json),
            "a `ReplyPath` must not select the root value"
        );
    }
});
