//! Copies each block of the page that is fenced as `rust NAME` to a file, for `src/NAME.rs` to test.

use std::path::PathBuf;
use std::{env, fs};

const PAGE: &str = "../docs/sdks.md";

fn main() {
    println!("cargo::rerun-if-changed={PAGE}");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("recipes");
    // Delete stale files, so that the test of a removed block fails to compile.
    if out.exists() {
        fs::remove_dir_all(&out).unwrap();
    }
    fs::create_dir(&out).unwrap();

    for block in fs::read_to_string(PAGE).unwrap().split("```rust").skip(1) {
        let (name, rest) = block.split_once('\n').unwrap();
        let (code, _) = rest.split_once("```").unwrap();
        let file = format!("{}.rs", name.trim());
        let is_tested = fs::exists(format!("src/{file}")).unwrap();
        assert!(is_tested, "a block in {PAGE} has no test in src/{file}");
        fs::write(out.join(file), code).unwrap();
    }
}
