//! Redirects.

mod choices;
mod following;
mod location;
