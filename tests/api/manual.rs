//! The manual holds together: its pages are listed, its code is compiled, and its links lead somewhere.

use std::path::{Path, PathBuf};

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

fn pages() -> Vec<PathBuf> {
    let mut pages: Vec<_> = Path::new("docs").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    pages.retain(|path| is_markdown(path));
    assert!(pages.len() > 10);
    pages
}

fn pages_and_readmes() -> Vec<PathBuf> {
    [pages(), vec!["README.md".into(), "graphs/README.md".into()]].concat()
}

fn is_markdown(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

/// A page's text outside its blocks of code, and what follows the opening fence of each block.
fn prose_and_languages(page: &Path) -> (String, Vec<String>) {
    let mut prose = String::new();
    let mut languages = Vec::new();
    let mut is_code = false;
    for line in read(page).lines() {
        if let Some(language) = line.trim_start().strip_prefix("```") {
            is_code = !is_code;
            languages.extend(is_code.then(|| language.to_owned()));
        } else if !is_code {
            prose.extend([line, "\n"]);
        }
    }
    assert!(!is_code, "{} ends inside a block of code", page.display());
    (prose, languages)
}

/// The targets of a page's links and images.
fn links(page: &Path) -> Vec<String> {
    let without_code: String = prose_and_languages(page).0.split('`').step_by(2).collect();
    without_code.split("](").skip(1).map(|rest| rest.split(')').next().unwrap().to_owned()).collect()
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|&character| character.is_alphanumeric() || "-_".contains(character)).collect()
    };
    prose_and_languages(page).0.lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_page_is_in_the_index_and_in_the_doctests() {
    let index = links(Path::new("README.md"));
    let root = read("src/lib.rs");
    for page in pages().iter().map(|page| page.display().to_string()) {
        assert!(index.contains(&page), "README.md does not list {page}");
        assert!(root.contains(&format!("\"../{page}\"")), "src/lib.rs does not include {page}");
    }
}

#[test]
fn no_rust_is_kept_from_the_compiler() {
    const LANGUAGES: [&str; 6] = ["rust", "rust,no_run", "python", "sh", "text", "toml"];
    for page in pages_and_readmes() {
        for language in prose_and_languages(&page).1 {
            assert!(LANGUAGES.contains(&&*language), "{}: {language:?} is none of {LANGUAGES:?}", page.display());
        }
    }
}

#[test]
fn every_relative_link_leads_to_its_file_and_heading() {
    let mut checked = 0;
    let mut broken = Vec::new();
    for page in pages_and_readmes() {
        for link in links(&page).into_iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || is_markdown(&target) && anchors(&target).iter().any(|own| own == anchor);
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", page.display()));
            }
            checked += 1;
        }
    }
    assert!(broken.is_empty() && checked > 100, "of {checked} links, these are broken: {broken:#?}");
}

#[test]
fn every_error_is_explained() {
    let source = read("src/base/error.rs");
    let page = read("docs/errors.md");
    let body = source.split("pub enum Error {").nth(1).unwrap().split("\n}").next().unwrap();
    let names = body.lines().filter_map(|line| line.strip_prefix("    ")?.split([' ', ',', '(']).next());
    let variants: Vec<_> = names.filter(|name| name.starts_with(char::is_uppercase)).collect();
    let missing: Vec<_> = variants.iter().filter(|name| !page.contains(&format!("`{name}`"))).collect();
    assert!(variants.len() > 30 && missing.is_empty(), "docs/errors.md lacks {missing:?}");
}

fn sources_in(folder: &Path) -> String {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| if path.is_dir() { sources_in(&path) } else { read(path) }).collect()
}

#[test]
fn the_list_of_ops_names_their_arguments_in_order() {
    let source = sources_in(Path::new("src/graph/ops")) + &sources_in(Path::new("src/graph/loops"));
    let page = read("docs/ops.md");
    let list = page.split("## The list").nth(1).unwrap().split("`nn` has").next().unwrap();
    let mut checked = 0;
    for (name, arguments) in list.split('`').skip(1).step_by(2).filter_map(|op| op.strip_suffix(')')?.split_once('(')) {
        let name = name.trim_start_matches("g.");
        // The others come from macros or other folders.
        let definitions = source
            .split("#[track_caller]\n    pub fn ")
            .filter_map(|rest| rest.strip_prefix(name)?.strip_prefix(['(', '<']));
        let named = definitions.map(|rest| {
            let parameters = rest.split(" {").next().unwrap().split_once("self").unwrap_or_default().1;
            let before_colons =
                parameters.split("where").next().unwrap().rsplit_once(": ").map(|(head, _)| head.split(": "));
            Vec::from_iter(before_colons.into_iter().flatten().map(|head| head.rsplit(' ').next().unwrap())).join(", ")
        });
        let named = Vec::from_iter(named);
        assert!(named.is_empty() || named.iter().any(|own| own == arguments), "`{name}` takes {named:?}");
        checked += named.len().min(1);
    }
    assert!(checked > 100, "{checked}");
}
