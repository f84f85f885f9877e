//! The fixes that depend on a job's framework, which `data/framework-fixes.tsv` lists.

use gpuwhy_evidence::{FindingId, Job, table};

use crate::finding::Reference;

/// The fix for one of the job's frameworks, and the page that supports it.
pub(crate) fn for_framework(id: FindingId, job: &Job) -> Option<(&'static str, Option<Reference>)> {
    let mut rows = table::rows(include_str!("../../data/framework-fixes.tsv"));
    let [.., fix, kind, url] = rows.find(|[finding, framework, _, _, _]| {
        table::required::<FindingId>(finding) == id && job.uses(framework)
    })?;
    Some((fix, table::optional(kind).map(|kind| Reference { url: url.into(), kind })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_reached_and_the_first_framework_that_a_job_uses_wins() {
        let using = |names: &[&str]| Job {
            frameworks: names.iter().map(|name| name.to_string()).collect(),
            ..Job::default()
        };
        for [id, framework, fix, _, url] in
            table::rows(include_str!("../../data/framework-fixes.tsv"))
        {
            let rule = format!("{}.rs", id.replace('-', "_"));
            let mut folders = std::fs::read_dir("src/rules").unwrap().flatten();
            let code =
                folders.find_map(|folder| std::fs::read_to_string(folder.path().join(&rule)).ok());
            assert!(code.unwrap().contains("fixes::for_framework"), "{id} does not read the table");
            let (found, source) = for_framework(table::required(id), &using(&[framework])).unwrap();
            assert_eq!((found, source.as_ref().map_or("-", |source| &source.url)), (fix, url));
        }
        let fix = |names| for_framework(FindingId::LaunchBound, &using(names)).map(|(fix, _)| fix);
        assert!(fix(&["torch", "vllm", "python"]).unwrap().contains("--enforce-eager"));
        assert_eq!(fix(&["python"]), None);
    }
}
