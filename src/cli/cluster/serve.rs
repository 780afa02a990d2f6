//! `troupe cluster serve`: the server of a `remote` row.

use anyhow::anyhow;
use troupe::kernel::describe;
use troupe::messages::host::Host;

use super::Launch;

/// It boots no profile: the limits come from the other end, and no key is needed here.
pub(super) async fn run(launch: &Launch) -> anyhow::Result<u8> {
    let environment = &launch.environment;
    let (home, cwd) = (environment.home().to_owned(), environment.cwd().to_owned());
    let mut host = Host::new(home, cwd, "remote".to_owned(), environment.variables().clone());
    host.dsh_home = environment.dsh_home().map(Into::into);
    let plugins = [troupe_exec::plugins(), troupe_files::plugins()].concat();
    let served =
        troupe_remote::serve(troupe_machine::local(host.into()), &plugins, tokio::io::stdin(), tokio::io::stdout())
            .await;
    served.map(|()| 0).map_err(|fault| anyhow!(describe(&*fault)))
}
