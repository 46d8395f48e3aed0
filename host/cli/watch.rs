//! `run --watch`: reloads when the pipeline file, a plugin or what a script imports has changed.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::run::reload;
use crate::config::Origin;
use crate::pipeline::{Pipeline, Running};
use crate::plugin::{Code, Language, Script};

const EVERY: Duration = Duration::from_millis(200);

/// Each file's inode, size and time of change.
type Look = Vec<(PathBuf, Option<(u64, u64, i64, i64)>)>;

/// Polled, which also follows the symlinks that Kubernetes swaps and works on any file system.
pub struct Watch {
    files: BTreeSet<PathBuf>,
    /// Where a script is, since a module that it lacks may yet be saved beside it.
    folders: BTreeSet<PathBuf>,
    last: Look,
}

impl Watch {
    pub fn new(origin: &Origin, pipeline: &Pipeline) -> Self {
        let mut watch = Watch { files: [origin.path.clone()].into(), folders: BTreeSet::new(), last: Vec::new() };
        for (spec, _) in pipeline.plugins() {
            let Code::File(path) = &spec.code else { continue };
            watch.files.insert(path.clone());
            let Some(language) = Language::of(path) else { continue };
            let folder = Path::new(".").join(path.parent().unwrap_or(path));
            let imports = Script::read(path, language).map(|script| script.files()).unwrap_or_default();
            watch.files.extend(imports.iter().map(|name| folder.join(name)).chain([folder.join("requirements.txt")]));
            watch.folders.insert(folder);
        }
        Watch { last: watch.look(), ..watch }
    }

    fn look(&self) -> Look {
        let beside = self.folders.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
        let scripts = beside.map(|file| file.path()).filter(|path| Language::of(path).is_some());
        let paths: BTreeSet<_> = scripts.chain(self.files.iter().cloned()).collect();
        let stamp = |path: &Path| path.metadata().ok().map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()));
        paths.into_iter().map(|path| (path.clone(), stamp(&path))).collect()
    }

    pub async fn follow(mut self, host: Running, origin: Origin) {
        let mut changed = false;
        loop {
            tokio::time::sleep(EVERY).await;
            let now = self.look();
            if now != self.last {
                (self.last, changed) = (now, true);
            } else if std::mem::take(&mut changed) {
                // The writer has been still for a moment. Reading a script can install its packages.
                let again = origin.clone();
                let renewed = tokio::task::spawn_blocking(move || again.load().map(|it| Watch::new(&again, &it)));
                if let Ok(Ok(watch)) = renewed.await {
                    self = watch;
                }
                reload(&host, &origin).await;
            }
        }
    }
}
