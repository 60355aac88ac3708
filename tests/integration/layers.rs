//! Each source directory imports only from earlier ones, and no files import each other in a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 13] = [
    "runtime", "url", "policy", "report", "limits", "dns", "guard", "tls", "connect", "message",
    "protocol", "pool", "client",
];

/// Reads each source file under `directory`, without its comments and tests.
fn read_sources(directory: &str) -> BTreeMap<PathBuf, String> {
    let mut paths = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)];
    let mut sources = BTreeMap::new();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(
                fs::read_dir(path)
                    .unwrap()
                    .map(|entry| entry.unwrap().path()),
            );
        } else if !path.ends_with("tests.rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            let lines = lines.filter(|line| !line.trim_start().starts_with("//"));
            sources.insert(path, Vec::from_iter(lines).join("\n"));
        }
    }
    sources
}

fn split_identifiers(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
}

/// Returns the identifiers that `code` imports from its own crate. A re-export counts only if the
/// code also uses it.
fn list_imports(code: &str) -> BTreeSet<&str> {
    let mut imports = BTreeSet::new();
    for (index, _) in ["crate::", "super::", "self::"]
        .iter()
        .flat_map(|it| code.match_indices(it))
    {
        let is_use = code[..index].ends_with("use ");
        let is_reexport = is_use
            && code[..index]
                .rsplit('\n')
                .next()
                .unwrap()
                .starts_with("pub");
        let is_path_end =
            |c: char| c == ';' || !(is_use || c.is_alphanumeric() || "_:".contains(c));
        let path = code[index..].split(is_path_end).next().unwrap();
        let is_used = |name: &&str| split_identifiers(code).filter(|it| it == name).count() > 1;
        imports.extend(split_identifiers(path).filter(|name| !is_reexport || is_used(name)));
    }
    imports
}

/// Returns the names of the items that `code` makes visible to other files.
fn list_definitions(path: &Path, code: &str) -> Vec<String> {
    // A child module can also import its parent's private items.
    let is_parent = ["mod.rs", "lib.rs", "main.rs"]
        .iter()
        .any(|name| path.ends_with(name));
    let top_level = code
        .lines()
        .filter(|line| line.starts_with("pub") || (is_parent && !line.starts_with(' ')));
    let keywords = ["struct", "enum", "trait", "type", "fn", "const", "static"];
    let names = top_level.filter_map(|line| {
        let mut words = split_identifiers(line).skip_while(|word| !keywords.contains(word));
        words.find(|word| !keywords.contains(word))
    });
    names.map(str::to_owned).collect()
}

/// Returns the files that are on an import cycle, or that import a file on one.
fn find_import_cycles(sources: &BTreeMap<PathBuf, String>) -> Vec<&PathBuf> {
    let definitions = Vec::from_iter(
        sources
            .iter()
            .map(|(path, code)| (path, list_definitions(path, code))),
    );
    let mut graph = BTreeMap::from_iter(sources.iter().map(|(path, code)| {
        let imports = list_imports(code);
        let imported = definitions.iter().filter(|(other, names)| {
            *other != path && names.iter().any(|name| imports.contains(name.as_str()))
        });
        (path, Vec::from_iter(imported.map(|(other, _)| *other)))
    }));
    while let Some((&leaf, _)) =
        (graph.iter()).find(|(_, edges)| !edges.iter().any(|it| graph.contains_key(it)))
    {
        graph.remove(leaf);
    }
    graph.into_keys().collect()
}

#[test]
fn layer_imports_only_earlier_layers() {
    let layers = LAYERS
        .iter()
        .enumerate()
        .map(|(index, layer)| (*layer, &LAYERS[index + 1..]));
    // These use only the public API, which the crate's root exports.
    for (layer, forbidden) in layers.chain([("agent", &LAYERS[..]), ("middleware", &LAYERS[..])]) {
        for (path, code) in read_sources(&format!("src/{layer}")) {
            for import in code
                .split("crate::")
                .skip(1)
                .filter_map(|it| split_identifiers(it).next())
            {
                assert!(!forbidden.contains(&import), "{path:?} imports `{import}`");
            }
        }
    }
}

#[test]
fn files_have_no_import_cycles() {
    let directories = [
        "src/url",
        "src/policy",
        "src/report",
        "src/tls",
        "src/middleware",
        "src/testing",
        "src/dns/system",
        "src/guard/interfaces",
        "src/connect",
        "src/message",
        "src/protocol",
        "src/pool",
        "src/client",
        "src/agent/colvo",
        "src/agent/deepblocker",
        "proxy/src",
    ];
    for directory in directories {
        let sources = read_sources(directory);
        assert_eq!(find_import_cycles(&sources), Vec::<&PathBuf>::new());
    }
}

#[test]
fn import_cycle_is_detected_through_reexport() {
    let sources = |last_import: &str| {
        BTreeMap::from([
            ("mod.rs".into(), "pub use self::a::First;".to_owned()),
            (
                "a.rs".into(),
                "use super::b::{\n    Second,\n};\npub struct First;".to_owned(),
            ),
            (
                "b.rs".into(),
                format!("use super::{last_import};\npub(super) enum Second {{}}"),
            ),
        ])
    };
    assert_eq!(find_import_cycles(&sources("First")).len(), 2);
    assert_eq!(find_import_cycles(&sources("Other")).len(), 0);
}
