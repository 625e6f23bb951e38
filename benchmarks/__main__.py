import argparse
import functools
import math
import tempfile
from pathlib import Path

from benchmarks import end_to_end, gpu, input_pipeline, latency, plain_keras, prediction, serving, throughput
from benchmarks.harness import Case, format_table, measure_case

GROUPS = {
    "training": throughput.build_training_cases,
    "families": throughput.build_family_cases,
    "keras": plain_keras.build_cases,
    "input": input_pipeline.build_cases,
    "serving": serving.build_cases,
    "precisions": serving.build_precision_cases,
    "loops": prediction.build_predictor_cases,
    "http": prediction.build_http_cases,
    "cifar": end_to_end.build_cifar_cases,
    "finetune": end_to_end.build_finetune_cases,
    "predict": end_to_end.build_predict_cases,
    "detection": end_to_end.build_detection_cases,
    "detr": end_to_end.build_detr_cases,
    "segmentation": end_to_end.build_segmentation_cases,
    "waits": latency.build_cases,
    "scale": latency.build_scale_cases,
    "gpu": gpu.build_cases,
}


@functools.cache
def measure_peak_flops() -> float:
    """Returns the FLOP/s of a bfloat16 matmul. Called lazily, since it takes minutes on a CPU without bfloat16."""
    rounds, _ = measure_case(Case("limit", {"limit": throughput.run_matmul}), 5)["limit"]
    peak_flops = max(row["rate"] for row in rounds)
    print(f"The limit, a 2048-square bfloat16 matrix product: {peak_flops / 1e9:.0f} GFLOP/s\n", flush=True)
    return peak_flops


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="See docs/performance.md.")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument(
        "--data", type=Path, default=Path(), help="holds the data sets that docs/performance.md names"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases with this in their title")
    options = parser.parse_args()
    for group in options.groups or GROUPS:
        with tempfile.TemporaryDirectory() as temp_directory:
            for case in GROUPS[group](options.data.resolve(), Path(temp_directory)):
                if options.only in case.title:
                    peak_flops = measure_peak_flops() if case.flops else math.nan
                    print(
                        format_table(case, measure_case(case, options.rounds), peak_flops),
                        end="\n\n",
                        flush=True,
                    )
