//! Resolution of a `Location` against the request's URL.

use egress_guard::testing::Network;
use egress_guard::{Redirects, Target};
use percent_encoding::percent_decode_str;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use url::Url;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn path_and_query_are_not_reencoded() {
    const SIGNED: &str = "/{a}^|[b]/it's%2fc%2Ed?name*=UTF-8''a.pdf&x={^}\\/../%7e";
    for prefix in ["https://b.example", "//b.example/x/..", "", ".", "x/%2E%2e"] {
        let network = Network::new();
        for name in ["a.example", "b.example"] {
            start_mock_server(&network, name, move |request| match request.uri().path() {
                "/" => build_redirect(302, format!("{prefix}{SIGNED}#fragment")),
                _ => respond_ok(request),
            });
        }
        let client = network.client().redirects(Redirects::follow(1));
        client.build().unwrap().get(URL).send().await.unwrap();
        assert_eq!(network.requests()[1].uri(), SIGNED, "{prefix}");
    }
}

#[test]
fn inherited_path_and_query_are_not_reencoded() {
    let base = Target::parse("https://a.example/{a}/b?q='1'").unwrap();
    for (reference, expected) in [
        ("", "/{a}/b?q='1'"),
        ("#top", "/{a}/b?q='1'"),
        ("?", "/{a}/b?"),
        ("c", "/{a}/c"),
    ] {
        assert_eq!(base.join(reference).unwrap().path_and_query(), expected);
    }
}

proptest! {
    #![proptest_config(create_proptest_config(5000, "proptest-regressions/location.txt"))]

    #[test]
    fn join_matches_url_standard_except_for_encoding(
        base in select(BASE_URLS),
        prefix in select(PREFIXES),
        tokens in vec(select(TOKENS), 0..8),
    ) {
        let reference = format!("{prefix}{}", tokens.concat());
        let decode_url = |target: Target| percent_decode_str(&target.to_url()).collect::<Vec<_>>();
        let expected = join_with_url_crate(base, &reference);
        let expected = expected.and_then(|url| Target::parse(url.as_str()).ok());
        let actual = Target::parse(base).unwrap().join(&reference).ok();
        prop_assert_eq!(actual.map(decode_url), expected.map(decode_url), "{:?}", reference);
    }
}

fn join_with_url_crate(base: &str, reference: &str) -> Option<Url> {
    let base = Url::parse(base).unwrap();
    let reference = reference.trim_start_matches(|character| character <= ' ');
    // The standard reads `///host` as `//host`. The url crate does so only after a scheme.
    if reference.starts_with(['/', '\\']) {
        return base.join(&format!("{}:{reference}", base.scheme())).ok();
    }
    base.join(reference).ok()
}

const BASE_URLS: &[&str] = &[
    "https://a.example/",
    "https://u:p@a.example:8443/one/two/page?q='1'",
    "http://a.example./one//two/..",
];
const PREFIXES: &[&str] = &["", "", "/", "//", "https:", "HTTP:", "https://", "ftp://"];
const TOKENS: &[&str] = &[
    "/",
    "/",
    "\\",
    ".",
    "..",
    "%2e",
    "%2F",
    "?",
    "#",
    "@",
    ":",
    ":81",
    " ",
    "\t",
    "\u{1}",
    "'",
    "{",
    "ü",
    "ab",
    "b.example",
    "0x7f.1",
    "[::1]",
];
