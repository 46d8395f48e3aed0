//! The flags that many commands share, and the pipeline that they name.

use std::path::PathBuf;

use clap::Args;

use crate::config::Origin;
use crate::pipeline::Invalid;
use crate::store::Folder;

#[derive(Args)]
pub struct PipelineArgs {
    /// A pipeline file, or a Flink SQL job
    pub pipeline: PathBuf,
    /// Overrides a key, as source.port=1444 or plugin.NAME.config.mode=hash
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
    /// Only this one of the pipeline's databases
    #[arg(long, value_name = "NAME")]
    pub database: Option<String>,
}

impl PipelineArgs {
    pub fn origin(&self) -> Origin {
        Origin { path: self.pipeline.clone(), overrides: self.overrides.clone(), plugins: Vec::new() }
    }

    /// How another command would name it.
    pub fn label(&self) -> String {
        crate::text::shell_word(&self.pipeline.display().to_string())
    }

    /// For commands that can't be for only one database.
    pub fn require_whole(&self) -> anyhow::Result<()> {
        anyhow::ensure!(self.database.is_none(), Invalid(crate::admin::FOR_ALL.into()));
        Ok(())
    }

    /// For commands that only reach a pipeline's state, where any other override would be ignored.
    pub fn locate(&self) -> anyhow::Result<(String, Folder)> {
        if self.overrides.iter().any(|setting| !setting.starts_with("state-dir=") && !setting.starts_with("name=")) {
            anyhow::bail!(Invalid(
                "here --set takes only state-dir and name. Edit the file, or use `lsnpipe plugin swap --config`".into()
            ));
        }
        let (name, folder) = self.origin().locate()?;
        // Its state is out of date, and a takeover would undo any change to it.
        if folder.is_standing_by()? {
            anyhow::bail!("{name} is standing by here. Run this on the host that is running it");
        }
        Ok((name, folder))
    }
}

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// Reports as JSON
    #[arg(long)]
    pub json: bool,
}
