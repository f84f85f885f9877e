//! Masks a command line. It keeps the program, the names of flags and variables, and values that
//! are plainly harmless. A secret can have any form, so all else goes.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::{MASK, harmless, pattern};

const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "ksh", "ash"];
const MAX_INTERPRETER_FLAGS: usize = 8;

pub struct Masker<'a> {
    /// Whether a word names a file or a program.
    pub exists: &'a dyn Fn(&str) -> bool,
    /// Gets each value that must be masked, and returns what to show instead.
    pub hide: &'a mut dyn FnMut(&str) -> String,
    /// The names that stand in a script as `{NAME}`.
    pub placeholders: &'a [String],
}

/// What a word is, going by the words before it.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Program,
    /// It follows `python -m`.
    Module,
    /// It follows `sh -c`.
    Script,
    /// It follows a flag such as `--password`.
    Secret,
    Argument,
}

fn role(before: &[String]) -> Role {
    let is_assignment = |word: &String| word.contains('=') && !word.starts_with('-');
    let Some(last) = before.last().filter(|_| !before.iter().all(is_assignment)) else {
        return Role::Program;
    };
    // The program that the last flag belongs to. In `python a.py -m x`, that is a.py.
    let interpreter = || {
        let mut recent = before.iter().rev().take(MAX_INTERPRETER_FLAGS);
        let program = recent.find(|word| !word.starts_with('-') && *word != "pipefail");
        program.and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    };
    let has_dash_c = |flags: &str| flags.contains('c') && !flags.starts_with('-');
    match last.strip_prefix('-') {
        Some(flag) if !flag.contains('=') && harmless::names_a_secret(flag) => Role::Secret,
        Some("m") if interpreter().starts_with("python") => Role::Module,
        Some(flags) if has_dash_c(flags) && SHELLS.contains(&interpreter()) => Role::Script,
        _ => Role::Argument,
    }
}

impl Masker<'_> {
    pub fn arguments(&mut self, words: &[String]) -> Vec<String> {
        (0..words.len()).map(|at| self.word(&words[at], role(&words[..at]))).collect()
    }

    /// Masks a shell script. What is kept stays as it was typed.
    pub fn script(&mut self, text: &str) -> String {
        // A word, or from a quotation mark that is never closed to the end.
        const SOURCE: &str = r#"(?s)(?:[^\s;&|()<>`'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*"|['"\\].*)+"#;
        static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(SOURCE));
        let (text, mut before, mut end) = (text.replace("\\\n", ""), Vec::new(), 0);
        let mask = |found: &Captures| {
            let typed = found.get_match();
            // Only the first command's program is certain. A later line may be a here-document.
            if !text[end..typed.start()].trim_matches([' ', '\t']).is_empty() && !before.is_empty()
            {
                before = vec![";".to_owned()];
            }
            end = typed.end();
            let (shown, word) = self.typed_word(typed.as_str(), role(&before));
            before.push(word);
            shown
        };
        WORD.replace_all(&text, mask).into_owned()
    }

    /// Masks one word of a script. Also returns the word without its quoting.
    fn typed_word(&mut self, typed: &str, role: Role) -> (String, String) {
        static VARIABLE: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"\$(?:[A-Z_]+|\{[A-Z_]+\}|[a-z]?$|[0-9@*?$!#])"));
        let Ok([word]) = <[String; 1]>::try_from(shlex::split(typed).unwrap_or_default()) else {
            return ((self.hide)(typed), String::new());
        };
        // A variable or placeholder does not show its value, so treat it as a harmless number.
        let mut expanded = word.clone();
        if role != Role::Script && !(self.exists)(&word) {
            for name in self.placeholders {
                expanded = expanded.replace(&format!("{{{name}}}"), "1");
            }
            if !typed.contains(['\'', '\\']) {
                expanded = VARIABLE.replace_all(&expanded, "1").into_owned();
            }
        }
        let shown = match self.word(&expanded, role) {
            masked if masked == expanded => typed.to_owned(),
            masked if role == Role::Script => format!("'{}'", masked.replace('\'', r"'\''")),
            masked => masked,
        };
        (shown, word)
    }

    fn word(&mut self, word: &str, role: Role) -> String {
        match role {
            Role::Program if harmless::is_program(word) => return word.to_owned(),
            Role::Module if harmless::is_name(word) => return word.to_owned(),
            Role::Script => return self.script(word),
            Role::Secret if !is_surely_a_flag(word) => return self.mask(word),
            _ if self.is_harmless(word) && !word.contains('=') || (self.exists)(word) => {
                return word.to_owned();
            }
            _ => {}
        }
        // Base64 ends in `=`, and must not be taken for `NAME=`.
        let is_assignment = |(name, value): &(&str, &str)| {
            harmless::is_name(name.trim_start_matches(['+', '~']))
                && !value.starts_with('=')
                && (!value.is_empty() || name.contains(['_', '-']))
        };
        match word.split_once('=').filter(is_assignment) {
            Some((name, value)) => format!("{name}={}", self.value(name, value)),
            None if is_flag(word) => word.to_owned(),
            None => self.mask(word),
        }
    }

    /// Masks the value of the flag or variable `name`.
    pub fn value(&mut self, name: &str, value: &str) -> String {
        match self.is_harmless(value) && !harmless::names_a_secret(name) {
            true => value.to_owned(),
            false => self.mask(value),
        }
    }

    fn is_harmless(&self, value: &str) -> bool {
        let is_path = |part: &str| (self.exists)(part) || harmless::is_script(part);
        harmless::is_plain_value(value) || is_path(value) || value.split([':', ',']).all(is_path)
    }

    fn mask(&mut self, value: &str) -> String {
        if value.is_empty() || value == MASK { value.to_owned() } else { (self.hide)(value) }
    }
}

/// After `--password`, a word with dashes may be the secret. It counts as the next flag only if
/// it is made of several words or of known ones.
fn is_surely_a_flag(word: &str) -> bool {
    word.strip_prefix("--").is_some_and(|flag| {
        let name = flag.split('=').next().unwrap_or_default();
        name.starts_with(char::is_alphabetic)
            && (harmless::is_plain_value(name)
                || name.contains(['_', '-']) && harmless::is_name(name))
    })
}

/// With one dash, a long one could be `-p` with a password straight after it.
fn is_flag(word: &str) -> bool {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| pattern("^(?:[a-zA-Z]{0,3}[0-9]{0,3}|[a-oq-z][a-z_-]{0,19})$"));
    match (word.strip_prefix("--"), word.strip_prefix('-')) {
        (Some(name), _) => harmless::is_name(name),
        (_, Some(name)) => NAME.is_match(name) || harmless::is_plain_value(name),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn masked(mask: impl FnOnce(&mut Masker) -> String) -> String {
        let exists = &|word: &str| ["data", "/opt/lib", "token=a/b.so"].contains(&word);
        mask(&mut Masker { exists, hide: &mut |_| "?".to_owned(), placeholders: &["N".to_owned()] })
    }

    fn of_words(line: &str) -> String {
        masked(|masker| masker.arguments(&shlex::split(line).unwrap()).join(" "))
    }

    #[test]
    fn what_is_harmless_stays() {
        for line in [
            "python -u -m torch.distributed.run --nproc-per-node 8 train.py",
            "./a --batch-size=32 --lr 3e-4 --max-len 131072 --steps 100000 --vocab 50257 -j8 -xvf",
            "a --dtype bf16 --device cuda:0 --attn flash_attention_2 --amp True --size 224x224 --mem 4G",
            "a --max-tokens 5 --pin-memory true --use-auth-token --bf16 --maxBatchSize 4 -- -gpu 0,1",
            "a --use_auth_token --per_device_train_batch_size 32 --no-auth --push_to_hub -ntomp 8 -bind-to core",
            "env NCCL_ALGO=Ring NCCL_PROTO=LL128 OMP_PROC_BIND=spread docker run nvcr.io/nvidia/pytorch:24.01-py3",
            "env CUDA_VISIBLE_DEVICES= LD_LIBRARY_PATH=/opt/lib:data python3.12 token=a/b.so +optim.lr=0.1",
            "env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True NCCL_P2P_DISABLE=1 --dir data",
        ] {
            assert_eq!(of_words(line), line);
        }
        for script in [
            r#"cd data && ./x.sh "$@" $HOME --n={N} 2>&1 | python 'b.py'; exit $?"#,
            "A=1 my-tool {N}",
        ] {
            assert_eq!(masked(|masker| masker.script(script)), script);
        }
    }

    #[test]
    fn the_rest_is_masked_and_names_stay() {
        for (line, shown) in [
            ("a --wandb-key=x wandb.key=x KEY=x", "a --wandb-key=? wandb.key=? KEY=?"),
            (
                "a --password 1234 --pin=0 --token -v --code 492817",
                "a --password ? --pin=? --token ? --code ?",
            ),
            ("a -phunter c2VjcmV0cGFzcw== 4111-1111-1111-1111 10.1.2.3", "a ? ? ? ?"),
            ("bash a.sh -c hunter; python a.py -m hunter", "bash a.sh -c ? python a.py -m ?"),
            ("a --model org/name --out missing/folder", "a --model ? --out ?"),
            (
                "bash -lc 'wandb login x; B=\"c d\" a.py > data'",
                "bash -lc wandb login ?; B=? a.py > data",
            ),
            ("sh -c 'cat <<E\nhunter\nE'", "sh -c cat <<?\n?\n?"),
            ("sh -c \"sh -c 'a --b x' 'open\"", "sh -c sh -c 'a --b ?' ?"),
        ] {
            assert_eq!(of_words(line), shown);
        }
    }

    proptest! {

        #[test]
        fn a_token_stays_nowhere(
            before in r#"(--?[a-z]{1,5}|sh|-c|python|-m|[ =:/@,;&|'"\\$(){}<#\n-]|é){0,8}"#,
            token in "[a-z][0-9][A-Z][0-9][a-zA-Z0-9]{8,30}",
            after in r#"[ =:/@,;&|'"\\$(){}<#\na-]{0,4}"#,
        ) {
            let script = format!("a {before}{token}{after}");
            let words: Vec<String> = script.split(' ').map(str::to_owned).collect();
            prop_assert!(!masked(|masker| masker.script(&script)).contains(&token));
            prop_assert!(!masked(|masker| masker.arguments(&words).join(" ")).contains(&token));
        }
    }
}
