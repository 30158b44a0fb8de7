//! How much more of the host's memory this process may take.

use std::path::Path;

use crate::base::cores::ranks_on_this_machine;

#[cfg(test)]
thread_local! {
    pub(crate) static ROOM_IN_A_TEST: std::cell::Cell<Option<usize>> = const { std::cell::Cell::new(None) };
}

/// This rank's share of what the machine and its control groups have free, where the system says.
pub(crate) fn host_room() -> Option<usize> {
    #[cfg(test)]
    if let Some(room) = ROOM_IN_A_TEST.get() {
        return Some(room);
    }
    Some(free_bytes("/proc".as_ref(), "/sys/fs/cgroup".as_ref())? / ranks_on_this_machine())
}

/// The number after `key` in a file of such lines. An empty key gives the file's only number.
fn number(path: &Path, key: &str) -> Option<usize> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

fn free_bytes(proc: &Path, cgroups: &Path) -> Option<usize> {
    let mut free = number(&proc.join("meminfo"), "MemAvailable:")?.saturating_mul(1024);
    let memberships = std::fs::read_to_string(proc.join("self/cgroup")).unwrap_or_default();
    for membership in memberships.lines() {
        // The two versions of control groups name the same figures differently.
        let (root, group, [limit, usage, prefix]) =
            match membership.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => (cgroups.to_owned(), group, ["memory.max", "memory.current", ""]),
                [_, "memory", group] => {
                    let names = ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"];
                    (cgroups.join("memory"), group, names)
                }
                _ => continue,
            };
        // A limit may be on any group above ours. In a container the root is the container's own.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let read = |file: &str, key: &str| number(&root.join(group).join(file), key);
            let (Some(limit), Some(usage)) = (read(limit, ""), read(usage, "")) else { continue };
            // Cached files give way to a program that needs their pages.
            let cached = ["inactive_file ", "active_file "]
                .map(|key| read("memory.stat", &format!("{prefix}{key}")).unwrap_or(0));
            free = free.min(limit.saturating_sub(usage.saturating_sub(cached.iter().sum())));
        }
    }
    Some(free)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_with(files: &[(&str, &str)]) -> Option<usize> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in
            [("meminfo", "MemFree: 1 kB\nMemAvailable:   10 kB\n")].iter().chain(files)
        {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        free_bytes(folder.path(), &folder.path().join("groups"))
    }

    #[test]
    fn the_tightest_limit_counts_and_cached_files_do_not() {
        assert_eq!(free_with(&[]), Some(10240));
        let second_version = [
            ("self/cgroup", "0::/job/step\n"),
            ("groups/job/step/memory.max", "max\n"),
            ("groups/job/step/memory.current", "100\n"),
            ("groups/job/memory.max", "5000\n"),
            ("groups/job/memory.current", "4000\n"),
            ("groups/job/memory.stat", "anon 1\ninactive_file 300\nactive_file 20\n"),
        ];
        assert_eq!(free_with(&second_version), Some(1320));
        let first_version = [
            ("self/cgroup", "5:cpu:/\n4:memory:/docker/id\n"),
            ("groups/memory/memory.limit_in_bytes", "3000\n"),
            ("groups/memory/memory.usage_in_bytes", "2500\n"),
            ("groups/memory/memory.stat", "inactive_file 9\ntotal_inactive_file 200\n"),
        ];
        assert_eq!(free_with(&first_version), Some(700));
    }
}
