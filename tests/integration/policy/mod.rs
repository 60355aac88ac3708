//! Address classification and policy evaluation.

mod default_tenant;
mod exceptions;
mod properties;
mod rule_forms;
mod rule_properties;
mod rules;
