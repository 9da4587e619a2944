//! Checks that no modules import each other in a circle, a parent and its own children aside.
//!
//! An import counts for the module that defines the item, wherever that is re-exported. One from `a::x` to `b::y`
//! counts as one from `a` to `b`, so folders cannot form a circle through different files either.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, UseTree};
use xtask::root;

/// The segments of a path. That of a module starts below `crate`.
type Name = Vec<String>;
type Graph = BTreeMap<Name, BTreeSet<Name>>;

#[derive(Default)]
struct Module {
    /// Every path that it names, as it is written.
    paths: Vec<Name>,
    /// Those of its `use` items, by the name that each brings in.
    imports: BTreeMap<String, Name>,
}

pub(crate) fn check() -> Result<()> {
    let mut found = Vec::new();
    for entry in root().join("crates").read_dir()? {
        let folder = entry?.path();
        let mut modules = BTreeMap::new();
        read_folder(&folder.join("src"), &[], &mut modules)?;
        if let Some(circle) = find_circle(&modules) {
            found.push(format!("{}: {circle}", folder.display()));
        }
    }
    if !found.is_empty() {
        bail!(
            "modules import each other in a circle; move what they share below them\n{}",
            found.join("\n")
        );
    }
    Ok(())
}

fn read_folder(
    folder: &Path,
    parent: &[String],
    modules: &mut BTreeMap<Name, Module>,
) -> Result<()> {
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let mut name = parent.to_vec();
        if !["lib", "mod"].contains(&&*stem) {
            name.push(stem.into());
        }
        if name.last().is_some_and(|last| last == "tests") {
            continue; // nothing imports tests, so they close no circle
        }
        if path.is_dir() {
            read_folder(&path, &name, modules)?;
        } else if path.extension() == Some("rs".as_ref()) {
            let module = Module::parse(&fs::read_to_string(&path)?);
            modules.insert(name, module.with_context(|| path.display().to_string())?);
        }
    }
    Ok(())
}

impl Module {
    fn parse(source: &str) -> Result<Self> {
        let mut module = Self::default();
        for item in syn::parse_file(source)?.items {
            match item {
                Item::Use(item) => module.add_use(Vec::new(), &item.tree),
                Item::Mod(_) => {} // a file of its own, or tests
                other => module.add_paths_in(other.into_token_stream()),
            }
        }
        Ok(module)
    }

    fn add_use(&mut self, mut path: Name, tree: &UseTree) {
        let (last, alias) = match tree {
            UseTree::Path(more) => {
                path.push(more.ident.to_string());
                return self.add_use(path, &more.tree);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.add_use(path.clone(), tree));
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        path.push(last.to_string());
        self.imports.insert(alias.to_string(), path.clone());
        self.paths.push(path);
    }

    /// It reads tokens, and so finds the paths in macros too.
    fn add_paths_in(&mut self, tokens: TokenStream) {
        let mut path = Vec::new();
        let mut colons = 0;
        for token in tokens {
            if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':') {
                colons += 1;
                continue;
            }
            if colons != 2 {
                self.add_path(std::mem::take(&mut path));
            }
            colons = 0;
            match token {
                TokenTree::Ident(ident) => path.push(ident.to_string()),
                // `pub(in crate::x)` imports nothing.
                TokenTree::Group(group) if group.stream().to_string().starts_with("in ") => {}
                TokenTree::Group(group) => self.add_paths_in(group.stream()),
                _ => {}
            }
        }
        self.add_path(path);
    }

    fn add_path(&mut self, path: Name) {
        if path.len() > 1 {
            self.paths.push(path);
        }
    }
}

/// The module that defines what `path` means in the module `from`. For another crate's item that is `from` itself.
fn resolve(modules: &BTreeMap<Name, Module>, from: &Name, path: &[String]) -> Name {
    let mut here = from.clone();
    for (index, segment) in path.iter().enumerate() {
        let child = [&here[..], std::slice::from_ref(segment)].concat();
        match segment.as_str() {
            "crate" => here.clear(),
            "super" => here.truncate(here.len().saturating_sub(1)),
            "self" => {}
            _ if modules.contains_key(&child) => here = child,
            _ => {
                let import = modules
                    .get(&here)
                    .and_then(|module| module.imports.get(segment));
                return match import.filter(|import| import[0] != *segment) {
                    Some(import) => resolve(modules, &here, &[import, &path[index + 1..]].concat()),
                    None => here,
                };
            }
        }
    }
    here
}

fn find_circle(modules: &BTreeMap<Name, Module>) -> Option<String> {
    let mut graph = Graph::new();
    for (from, module) in modules {
        for path in &module.paths {
            let to = resolve(modules, from, path);
            let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            if shared < from.len() && shared < to.len() {
                graph
                    .entry(from[..=shared].into())
                    .or_default()
                    .insert(to[..=shared].into());
            }
        }
    }
    let mut cleared = BTreeSet::new();
    let circle = graph
        .keys()
        .find_map(|start| walk(&graph, &mut vec![start], &mut cleared))?;
    Some(
        circle
            .iter()
            .map(|name| name.join("::"))
            .collect::<Vec<_>>()
            .join(" -> "),
    )
}

/// Searches depth first from the end of `trail`. No circle can be reached from a module that is `cleared`.
fn walk<'a>(
    graph: &'a Graph,
    trail: &mut Vec<&'a Name>,
    cleared: &mut BTreeSet<&'a Name>,
) -> Option<Vec<&'a Name>> {
    let here = *trail.last()?;
    for next in graph.get(here).into_iter().flatten() {
        if let Some(start) = trail.iter().position(|name| *name == next) {
            return Some([&trail[start..], &[next]].concat());
        }
        if !cleared.contains(next) {
            trail.push(next);
            if let Some(circle) = walk(graph, trail, cleared) {
                return Some(circle);
            }
            trail.pop();
        }
    }
    cleared.insert(here);
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn circle_in(files: &[(&str, &str)]) -> Option<String> {
        let name = |path: &str| path.split_terminator('/').map(String::from).collect();
        let modules = files
            .iter()
            .map(|(path, source)| (name(path), Module::parse(source).unwrap()));
        find_circle(&modules.collect())
    }

    #[test]
    fn a_circle_is_found_through_re_exports_macros_and_folders() {
        let root = ("", "pub use b::Thing;");
        let b = ("b", "use super::{a::{self, Other}};");
        for a in [
            "use crate::Thing;",
            "fn f() { m!(crate::b::g()); }",
            "struct S { x: super::Thing }",
        ] {
            assert_eq!(
                circle_in(&[root, ("a", a), b]).as_deref(),
                Some("a -> b -> a"),
                "{a}"
            );
        }
        let folders = [root, ("a", ""), ("a/x", "use crate::b::Thing;"), b];
        assert_eq!(circle_in(&folders).as_deref(), Some("a -> b -> a"));
    }

    #[test]
    fn a_parent_and_its_children_may_import_each_other() {
        let files = [
            ("", ""),
            ("a", "use x::X; use y::Y;"),
            ("a/x", "use super::{Own, y};"),
            ("a/y", "use super::Own;"),
        ];
        assert_eq!(circle_in(&files), None);
    }
}
