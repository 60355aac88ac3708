//! `Target` against the URL standard's parser.

#![no_main]

use egress_guard::Target;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // `Target` trims more kinds of whitespace than the standard, so `text` is kept off both ends.
    for text in [format!("https://{text}z"), format!("http://{text}/")] {
        let Ok(target) = Target::parse(&text) else {
            continue;
        };
        egress_guard_fuzz::assert_valid_target(&target);

        let (url, origin) = (url::Url::parse(&text).unwrap(), target.origin());
        let host = url.host_str().unwrap().trim_matches(['[', ']']);
        assert_eq!(origin.host(), host.trim_end_matches('.'));
        assert_eq!(Some(origin.port()), url.port_or_known_default());
        let has_credentials = !url.username().is_empty() || url.password().is_some();
        assert_eq!(target.credentials().is_some(), has_credentials);
    }
    if let Ok(target) = Target::parse(text) {
        egress_guard_fuzz::assert_valid_target(&target);
    }
});
