//! The first page of help, which lists the commands by who uses them.

use std::fmt::Write;

use clap::Command;

/// Each heading, and the commands under it.
const GROUPS: [(&str, &str); 5] = [
    ("For a researcher, on one machine", "demo new run report"),
    (
        "For a researcher, on a consortium's server",
        "sites datasets check submit jobs watch fetch stop resume remove",
    ),
    (
        "For a site's operator",
        "doctor site status review approve reject audit privacy forget discard",
    ),
    ("For the federation's operator", "provision kit serve"),
    ("Tools", "inspect average send receive completions"),
];

/// Clap has no headings for commands, so their list is written here.
pub(super) fn grouped(program: Command) -> Command {
    let heading_style = *program.get_styles().get_header();
    let name_style = *program.get_styles().get_literal();
    let mut page = String::from("{about}\n\n{usage-heading} {usage}\n\n");
    for (heading, names) in GROUPS {
        _ = writeln!(page, "{heading_style}{heading}:{heading_style:#}");
        for command in names.split(' ').flat_map(|it| program.find_subcommand(it)) {
            let name = command.get_name();
            let about = command.get_about().cloned().unwrap_or_default();
            _ = writeln!(page, "  {name_style}{name:<12}{name_style:#} {about}");
        }
        page.push('\n');
    }
    _ = writeln!(
        page,
        "{heading_style}Options:{heading_style:#}\n{{options}}"
    );
    page.push_str("\nEach command's --help has an example.");
    program.help_template(page)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn each_command_is_listed_once() {
        let page = grouped(Cli::command()).render_help().to_string();
        for command in Cli::command().get_subcommands() {
            let line = format!("\n  {} ", command.get_name());
            let times = usize::from(!command.is_hide_set());
            assert_eq!(page.matches(&line).count(), times, "{line} in {page}");
        }
    }
}
