//! `troupe doctor`: whether this machine is ready, and what to do if not.

use std::path::Path;
use std::time::Duration;

use rustix::fs::{Access, access};
use troupe::messages::host::Check;

use super::{Launch, print};

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

type Finding = Result<String, String>;

pub(super) async fn run(launch: &Launch) -> anyhow::Result<u8> {
    let mut findings = vec![("home".to_owned(), check_home(launch.environment.home()))];
    match launch.builder("headless").start().await {
        Err(error) => findings.push(("profile".to_owned(), Err(troupe::kernel::describe(&error)))),
        Ok(troupe) => {
            let booted = format!("`{}` boots, with {} rows", troupe.host().profile, troupe.rows().len());
            findings.push(("profile".to_owned(), Ok(booted)));
            for check in troupe.ctx().entries::<Check>().iter() {
                let finding = tokio::time::timeout(CHECK_TIMEOUT, check.run()).await;
                let finding = finding.unwrap_or_else(|_| Err(format!("no answer within {CHECK_TIMEOUT:?}")));
                findings.push((troupe::kernel::Entry::name(&**check).to_owned(), finding));
            }
            troupe.shutdown().await;
        }
    }
    let width = findings.iter().map(|(name, _)| name.len()).max().unwrap_or_default();
    for (name, finding) in &findings {
        let (mark, text) = finding.as_ref().map_or_else(|remedy| ("FAIL", remedy), |found| ("ok", found));
        print(format_args!("{mark:4}  {name:width$}  {text}\n"))?;
    }
    Ok(findings.iter().any(|(_, finding)| finding.is_err()).into())
}

/// Changes nothing: a home that does not exist yet is fine if it can be made.
fn check_home(home: &Path) -> Finding {
    let nearest = home.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(home);
    let unusable =
        |why| Err(format!("{}: {why}; mend that, or set TROUPE_HOME to another directory", nearest.display()));
    if !nearest.is_dir() {
        return unusable("not a directory".to_owned());
    }
    if let Err(error) = access(nearest, Access::WRITE_OK | Access::EXEC_OK) {
        return unusable(format!("cannot write here: {error}"));
    }
    if rustix::fs::statvfs(nearest).is_ok_and(|disk| disk.f_blocks > 0 && disk.f_bavail == 0) {
        return unusable("the disk is full".to_owned());
    }
    Ok(format!("{}{}", home.display(), if nearest == home { "" } else { " (made on first use)" }))
}
