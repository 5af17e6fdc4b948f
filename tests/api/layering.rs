//! A module imports only from the layers below it, and `unsafe` stays in the two layers that own memory.

use std::path::{Path, PathBuf};

const LAYERS: [&[&str]; 8] = [
    &["base"],
    &["graph"],
    &["reference", "formats", "nn", "optim"],
    &["compile", "onnx", "aten"],
    &["codegen"],
    &["backend"],
    &["runtime"],
    &["inspect"],
];

pub fn sources(directory: &Path) -> Vec<PathBuf> {
    let entries = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn modules_keep_to_their_layer() {
    let layer = |module: &str| LAYERS.iter().position(|modules| modules.contains(&module));
    let mut imports = 0;
    for path in sources(Path::new("src")) {
        let module = path.iter().nth(1).unwrap().to_str().unwrap();
        let is_rust = path.extension().is_some_and(|extension| extension == "rs");
        if !is_rust
            || ["lib.rs", "bin"].contains(&module)
            || path.iter().any(|part| part == "tests" || part == "tests.rs")
        {
            continue;
        }
        let own = layer(module).unwrap_or_else(|| panic!("{module} has no layer"));
        let text = std::fs::read_to_string(&path).unwrap();
        let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        assert!(!code.contains("unsafe ") || ["backend", "runtime"].contains(&module), "{} is unsafe", path.display());
        for rest in code.split("crate::").skip(1) {
            let used = rest.split(|character: char| !character.is_alphabetic()).next().unwrap();
            assert!(
                used == module || layer(used).is_some_and(|other| other < own),
                "{} uses crate::{used}",
                path.display()
            );
            imports += 1;
        }
    }
    assert!(imports > 100);
}
