//! Advice that must fit the machine and work as it is printed.

use crate::fake_machine::FakeMachine;
use crate::support::*;

#[test]
fn commands_work_on_ubuntu_and_on_old_drivers() {
    let page = |id: &str| run(&mut gpuwhy(&["rules", id, "--json"]), b"").stdout;
    for id in ["persistence-off", "probe-hung"] {
        assert!(page(id).contains("nvidia-smi -pm 1") && !page(id).contains("enable"), "{id}");
    }
    assert!(page("persistence-off").contains("nvidia-persistenced.service.d"));
    assert!(!page("no-kernel-image").contains("compute_cap"));
}

#[test]
fn the_iommu_option_fits_the_cpu_architecture() {
    for (architecture, expected, other) in
        [("aarch64", "iommu.passthrough=1", "iommu=pt"), ("x86_64", "iommu=pt", "passthrough")]
    {
        let machine = FakeMachine::with_gpus(2);
        machine.write("proc/sys/kernel/arch", architecture);
        (0..2).for_each(|gpu| {
            machine.write(&format!("{}/iommu_group/type", FakeMachine::gpu(gpu)), "DMA\n")
        });
        let run = machine.check();
        assert!(
            run.says("iommu-translates-p2p", "fix", expected)
                && !run.says("iommu-translates-p2p", "fix", other)
        );
    }
}
