use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::StubLibrary,
    title: "A link-time stub is loaded in place of the driver",
    detects: "CUDA error 34, the warning that NVML's stub prints, or a loader that picks libcuda or NVML from a stubs folder.",
    matters: "The toolkit's stubs exist so that programs can be linked on a machine with no driver. A program that loads one sees no GPU.",
    example: Example::Pasted("CUDA error: CUDA driver is a stub library"),
    fix: "Take the toolkit's stubs folder off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d, and remove any libcuda.so.1 link to a stub. At build time, name that folder in LIBRARY_PATH instead.",
    sources: &[sources::STUB_CASE],
    causes: &[],
    check,
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let error = evidence.error(Api::Cuda, &[34]).map(|error| &error.quote);
    let reported =
        error.or(evidence.message(MessageKind::StubLoaded).map(|message| &message.quote));
    let stubs = || evidence.libraries.iter().filter(|library| library.stub);
    let on_path = evidence.variable("LD_LIBRARY_PATH").filter(|path| {
        path.value.split(':').any(|folder| folder.trim_end_matches('/').ends_with("/stubs"))
    });
    let failed = evidence.error(Api::Cuda, &[3, 35, 100]).filter(|_| evidence.host.is_none());

    let draft = if let Some(stub) = stubs().next() {
        let path = stub.path.as_deref().unwrap_or_default();
        let draft = if reported.is_some() || !stub.name.ends_with(".so") {
            Draft::new(
                Error,
                Certain,
                format!(
                    "{} resolves to the stub {path}, not to the real library, so programs see no GPU",
                    stub.name
                ),
            )
        } else {
            let summary = format!(
                "programs that ask for {} get the stub {path}; those that ask for {0}.1 do not",
                stub.name
            );
            Draft::new(Warning, Likely, summary)
        };
        draft
            .subjects(stubs().map(|stub| &stub.name))
            .quotes(stubs().map(|stub| stub.quote.clone()))
    } else if reported.is_some() {
        // A copy of the stub can go by any name, in any folder.
        let picked = evidence
            .libraries
            .iter()
            .find(|library| library.name == "libcuda.so.1" && error.is_some());
        let which = picked
            .and_then(|library| library.path.as_deref())
            .unwrap_or("the library that was loaded");
        Draft::new(
            Error,
            Certain,
            format!("{which} is one of the toolkit's stubs, not the driver's own, so the program sees no GPU"),
        )
        .quotes(picked.map(|library| library.quote.clone()))
    } else if let (Some(_), Some(error)) = (on_path, failed) {
        Draft::new(Error, Likely, "CUDA did not start, and a stubs folder is on LD_LIBRARY_PATH")
            .quote(&error.quote)
    } else {
        on_path.filter(|_| evidence.host.is_none())?;
        Draft::new(
            Note,
            Possible,
            "a stubs folder is on LD_LIBRARY_PATH, where a program could load it in place of the driver",
        )
    };
    Some(draft.quotes(reported.cloned()).quotes(on_path.map(|path| path.quote.clone())))
}
