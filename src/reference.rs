//! Shell completions and the man page, generated from clap's definition of the command line.

use std::fmt::Write;

use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

const EXAMPLES: &str = "\
Examples:
  gpuwhy completions bash > ~/.local/share/bash-completion/completions/gpuwhy
  gpuwhy completions fish > ~/.config/fish/completions/gpuwhy.fish
  source <(gpuwhy completions zsh)";

pub const MAN_EXAMPLES: &str = "\
Examples:
  gpuwhy man | man -l -
  gpuwhy man > ~/.local/share/man/man1/gpuwhy.1";

const DESCRIPTION: &str = "gpuwhy looks at a machine, a log, a program or a running job, and reports findings: what happened, what it costs, what to type, and the source. The root cause comes first, and what could not be looked at is listed. It needs no CUDA toolkit, root or network, and changes no setting.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Completions {
    /// The shell to generate them for
    shell: Shell,
}

impl Completions {
    pub fn script(&self, mut definition: Command) -> anyhow::Result<String> {
        let (name, mut script) = (definition.get_name().to_owned(), Vec::new());
        clap_complete::generate(self.shell, &mut definition, name, &mut script);
        Ok(String::from_utf8(script)?)
    }
}

/// One page for all commands, so that one file installs it and one search covers it.
pub fn man_page(definition: Command) -> anyhow::Result<String> {
    let mut definition = definition.disable_help_subcommand(true);
    definition.build();
    let man = Man::new(definition.clone());
    // `.nh` turns off hyphenation, which would split flags.
    let mut page = rendered(|to| man.render_title(to))? + ".nh\n.ad l\n";
    page += &rendered(|to| man.render_name_section(to))?;
    page += &format!(".SH SYNOPSIS\n{}", usage(&definition));
    page += &format!(".SH DESCRIPTION\n{}", paragraph(DESCRIPTION));
    page += &examples(&definition);
    page += &rendered(|to| man.render_options_section(to))?;
    for command in definition.get_subcommands() {
        add_command_section(&mut page, command)?;
    }
    Ok(page)
}

fn add_command_section(page: &mut String, command: &Command) -> anyhow::Result<()> {
    let name = command.get_bin_name().unwrap_or_default();
    writeln!(page, ".SH \"{name}\"")?;
    *page += &paragraph(&command.get_about().unwrap_or_default().to_string());
    // The flags that all commands share are listed once, at the top.
    let is_shared = |flag: &clap::Arg| flag.is_global_set() || flag.get_id() == "help";
    let hide_shared = |flag| if is_shared(&flag) { flag.hide(true) } else { flag };
    let man = Man::new(command.clone().mut_args(hide_shared));
    *page += &usage(command);
    *page += &rendered(|to| man.render_options_section(to))?.replace(".SH ", ".SS ");
    *page += &examples(command);
    command.get_subcommands().try_for_each(|inner| add_command_section(page, inner))
}

fn usage(command: &Command) -> String {
    paragraph(command.clone().render_usage().to_string().trim_start_matches("Usage: "))
}

fn rendered(render: impl Fn(&mut Vec<u8>) -> std::io::Result<()>) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    render(&mut bytes)?;
    Ok(String::from_utf8(bytes)?)
}

fn paragraph(text: &str) -> String {
    Roff::new().control("PP", []).text([roman(text)]).render()
}

/// Renders `after_help`. Its first paragraph is a table of examples, which must not be refilled.
fn examples(command: &Command) -> String {
    let text = command.get_after_help().unwrap_or_default().to_string();
    let (table, remarks) = text.split_once("\n\n").unwrap_or((&text, ""));
    let table = paragraph(&table.replace("\n  ", "\n").replacen("Examples:\n", "", 1));
    format!(".SS EXAMPLES\n.RS -7\n.nf\n{table}.fi\n.RE\n{}", paragraph(remarks))
}
