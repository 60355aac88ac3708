//! Any bytes as a `Location`.

#![no_main]

use egress_guard::Target;

libfuzzer_sys::fuzz_target!(|location: &[u8]| {
    let base = Target::parse("https://u:p@a.example/dir/../page?q='1'").unwrap();
    if let Ok(target) = base.join(location) {
        egress_guard_fuzz::assert_valid_target(&target);
        assert!(target.credentials().is_none());
        target
            .join("next")
            .ok()
            .inspect(|next| assert_eq!(next.origin(), target.origin()));
    }
});
