//! `mod.rs` mounts this module twice, and the name that it gets there chooses the version.

use http::Version;

mod at_most_once;
mod bounded;
mod cancellation;
mod checked;
mod deadline;
mod helpers;
mod isolation;
mod no_leaks;
mod no_loosening;
mod pinned;
mod records;
mod runtimes;
mod uploads;

const VERSION: Version = match module_path!().as_bytes() {
    b"integration::promises::http1" => Version::HTTP_11,
    b"integration::promises::http2" => Version::HTTP_2,
    _ => panic!("the module is not named after a version"),
};
