"""Our speed beside well-tuned peers, in one run: python -m benchmarks --help"""

import os
import sys

# The peers are imported without keras_resnet, so their telemetry is disabled here, before any of them.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
sys.modules["openvino_telemetry"] = None
