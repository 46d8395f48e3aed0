//! Text that people wrote, and text for them to paste.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};

/// A pipeline file, or one that stands for it.
pub const LARGEST_FILE: u64 = 4 << 20;

/// Reads UTF-8, or whatever a byte order mark says.
pub fn read_text(path: &Path, largest: u64) -> Result<String> {
    let mut bytes = Vec::new();
    // A pipe or a device has no size to ask for.
    let read = std::fs::File::open(path).and_then(|file| file.take(largest + 1).read_to_end(&mut bytes));
    if read.context("it can't be read")? as u64 > largest {
        bail!("it is over {} MiB. Is it the right file?", largest >> 20);
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into()),
        _ => bail!("it is not UTF-8 text. Save it as UTF-8"),
    }
}

/// One argument of a command, as a shell must be given it.
pub fn shell_word(text: &str) -> String {
    let plain = !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_./-".contains(c));
    match text {
        _ if text.starts_with('-') => shell_word(&format!("./{text}")),
        _ if plain => text.into(),
        _ => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// A case of an enum, as its JSON spells it.
pub fn word(value: &impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or("").into()
}

const UNIT_FLAG: &str = " --database";

/// How commands name one unit of the pipeline that has this label.
pub fn label_of_unit(label: &str, unit: &str) -> String {
    match unit.starts_with('-') {
        true => format!("{label}{UNIT_FLAG}='{}'", unit.replace('\'', r"'\''")),
        false => format!("{label}{UNIT_FLAG} {}", shell_word(unit)),
    }
}

/// For the commands that take only a whole pipeline.
pub fn label_of_whole(label: &str) -> &str {
    label.split_once(UNIT_FLAG).map_or(label, |(whole, _)| whole)
}
