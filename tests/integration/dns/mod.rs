//! Name resolution.

mod resolver;
mod sharing;
