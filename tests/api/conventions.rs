//! Two rules for the library's source that no lint checks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Each Rust file of the library, with its text.
fn library() -> Vec<(PathBuf, String)> {
    let files = crate::layering::sources(Path::new("src")).into_iter();
    let files = files.filter(|path| path.extension().is_some_and(|end| end == "rs") && !path.starts_with("src/bin"));
    files.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

/// The type that a line declares. An indented `type` is an associated one, whose name its trait gives.
fn declared_type(line: &str) -> Option<&str> {
    let mut words = line.split_whitespace().skip_while(|word| word.starts_with("pub") || word.ends_with(')'));
    let keyword = words.next()?;
    let declares = ["struct", "enum", "trait"].contains(&keyword) || (keyword == "type" && !line.starts_with(' '));
    let name = words.next()?.split(|character: char| !character.is_alphanumeric()).next()?;
    (declares && !name.is_empty()).then_some(name)
}

#[test]
fn a_search_for_a_type_finds_one() {
    let library = library();
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for (path, text) in &library {
        text.lines().filter_map(declared_type).for_each(|name| files.entry(name).or_default().push(path));
    }
    assert!(files.len() > 300);
    files.retain(|_, files| files.len() > 1);
    assert!(files.is_empty(), "these types share a name: {files:#?}");
}

/// The numbers of the lines with a wildcard arm, in a match whose other arms name element types.
fn wildcards_on_element_types(text: &str) -> Vec<usize> {
    let lines: Vec<_> = text.lines().collect();
    let indent = |line: &str| line.len() - line.trim_start().len();
    let is_such_an_arm = |&number: &usize| {
        let own = indent(lines[number]);
        let earlier_arms = lines[..number].iter().rev().take_while(|line| line.is_empty() || indent(line) >= own);
        let mut patterns = earlier_arms.filter(|line| indent(line) == own).filter_map(|line| line.split("=>").next());
        lines[number].trim_start().starts_with("_ =>")
            && patterns.any(|pattern| pattern.split(" if ").next().is_some_and(|pattern| pattern.contains("DType::")))
    };
    (0..lines.len()).filter(is_such_an_arm).map(|number| number + 1).collect()
}

#[test]
fn a_new_element_type_would_fall_into_no_wildcard_arm() {
    assert_eq!(wildcards_on_element_types("match dtype {\n    DType::F64 => 8,\n    _ => 4,\n}"), [3]);
    for (path, text) in library() {
        assert_eq!(wildcards_on_element_types(&text), [0; 0], "{} has one", path.display());
    }
}

#[test]
fn the_library_never_changes_the_environment() {
    let changes = |text: &str| text.contains("set_var(") || text.contains("remove_var(") || text.contains("setenv(");
    let files: Vec<_> = library().into_iter().filter(|(_, text)| changes(text)).map(|(path, _)| path).collect();
    assert!(files.is_empty(), "another thread may be reading it: {files:?}");
}
