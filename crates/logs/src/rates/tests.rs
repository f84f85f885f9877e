use gpuwhy_evidence::RateUnit::{self, Images, Iterations, Requests, Samples, Tokens};
use gpuwhy_evidence::Snapshots;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn rates(text: impl AsRef<[u8]>) -> Vec<(RateUnit, f64)> {
    crate::rates(text.as_ref()).iter().map(|rate| (rate.unit, rate.per_second)).collect()
}

#[test]
fn the_usual_forms_are_read() {
    for (text, unit, per_second) in [
        ("1234.5 samples/s", Samples, 1234.5),
        ("epoch 3: loss 0.31, 812 img/s | 3.5 GB", Images, 812.0),
        ("throughput:\x1b[32m1,234,567\x1b[0m tokens/sec", Tokens, 1234567.0),
        ("step 7 | dt: 93.20ms | tok/sec: 175,800 | mfu: 40", Tokens, 175800.0),
        ("loss 0.3 | tok/s 12.5k", Tokens, 12500.0),
        ("1 images/sec: 31.6 +/- 0.0 (jitter = 0.0) 8.318", Images, 31.6),
        ("Img/sec per GPU: 301.5 +-2.1", Images, 301.5),
        ("Throughput (samples/s): 88.", Samples, 88.0),
        ("123.5 ± 4.1 samples per second", Samples, 123.5),
        ("| Samples_Per_Second |   1.16e+04 |", Samples, 11600.0),
        ("RunningAvgSamplesPerSec=12.5, MemAllocated=1GB", Samples, 12.5),
        ("{'train_runtime': '1.1e+04', 'train_samples_per_second': '5.989'}", Samples, 5.989),
        ("  train_samples_per_second =      8.153", Samples, 8.153),
        ("Request throughput (req/s):   7.25", Requests, 7.25),
        (" 40%|████      | 4/10 [00:01<00:02,  3.25it/s]", Iterations, 3.25),
        ("Epoch 0: 1%| | 795/77225 [9:07:58<878:01:48, 2.50s/it, loss=3.1]", Iterations, 0.4),
        ("938/938 [======] - 5s 5ms/step - loss: 0.2", Iterations, 200.0),
        ("INFO:tensorflow:global_step/sec: 2.5", Iterations, 2.5),
    ] {
        assert_eq!(rates(text), [(unit, per_second)], "{text}");
    }
}

#[test]
fn what_is_not_surely_the_jobs_rate_is_left_out() {
    for text in [
        "link: 100 Mbit/s, 3 MB/s",
        "0%|   | 0/10 [00:00<?, ?it/s]",
        "loss 0.3 img/s 1200",
        "1,5 it/s and tok/s: 2,5",
        "0.0 tokens/s, 0.00s/it, 1e999 img/s, -3 img/s",
        "read 5 images/small/a.png and 7 tokens/sample",
        "12:30 samples/s",
        "0.38 ms per token",
        "Loading checkpoint shards: 100%|██| 2/2 [00:01<00:00,  1.20it/s]",
        "Map: 100%|██| 1000/1000 [00:00<00:00, 12345.60 examples/s]",
    ] {
        assert_eq!(rates(text), [], "{text}");
    }
}

#[test]
fn one_series_stands_for_each_unit() {
    let trainer =
        "1/3 [00:09<00:18, 8.00s/it]\r2/3 [00:10<00:05, 2.00it/s]\r3/3 [00:11<00:00, 2.10it/s]
        {'eval_samples_per_second': 90.0}\n{'eval_samples_per_second': 91.0}
        {'train_samples_per_second': 16.0, 'train_steps_per_second': 1.0}";
    assert_eq!(rates(trainer), [(Samples, 16.0), (Iterations, 2.0)]);
    let server = "Avg prompt throughput: 1069.7 tokens/s, Avg generation throughput: 3.6 tokens/s";
    assert_eq!(rates(server), [(Tokens, 3.6)]);
    let llama =
        "prompt eval time = 3.38 ms / 9 tokens ( 0.38 ms per token, 2661.15 tokens per second)
        eval time = 90.00 ms / 9 runs ( 10.00 ms per token, 100.00 tokens per second)";
    assert_eq!(rates(llama), [(Tokens, 100.0)]);
}

#[test]
fn the_median_of_a_long_log_covers_all_of_it() {
    let log: String = (1..=5000).map(|rate| format!("step {rate}: {rate} img/s\n")).collect();
    assert!((rates(log)[0].1 - 2500.0).abs() < 10.0);
}

#[test]
fn rates_are_found_beside_other_evidence() {
    let (text, mut snapshots) = ("5 img/s\nCUDA error: out of memory\n", Snapshots::default());
    assert_eq!(crate::read_with_rates("job", text.as_bytes(), &mut snapshots).len(), 1);
    assert!(snapshots.finish()[0].is_informative());
}

proptest! {
    #![proptest_config(Config {
        cases: 200,
        rng_seed: RngSeed::Fixed(2026),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_text_gives_only_usable_rates(
        text in r"([0-9]{1,4}|e[-+]?[0-9]{1,3}|it/s|s/it|tok/sec|ms per step|[ ,.:=|±k\r\n\]]|\PC){0,30}",
    ) {
        prop_assert!(rates(text).iter().all(|(_, rate)| rate.is_finite() && *rate > 0.0));
    }

    #[test]
    fn a_printed_number_is_read_back(rate in 1e-3..1e9, label in "[a-z]{0,8} [0-9]{1,3}", form in 0..3usize) {
        let forms = [format!("{rate} img/s"), format!("images/sec: {rate}"), format!("{rate:e}img/s")];
        prop_assert_eq!(rates(format!("{label}, {}", forms[form])), [(Images, rate)]);
    }
}
