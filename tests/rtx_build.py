"""Builds pieces with TensorRT-RTX directly, in a process of its own, since some models crash it."""

import pickle
import subprocess
import sys


def build_errors(pieces):
    """For each piece: None if it builds, else what TensorRT logged."""
    jobs = [
        (piece.proto.SerializeToString(), [{k: tuple(v) for k, v in one.items()} for one in piece.profiles])
        for piece in pieces
    ]
    errors = []
    while len(errors) < len(jobs):
        done = subprocess.run(
            [sys.executable, __file__], input=pickle.dumps(jobs[len(errors) :]), capture_output=True
        )
        lines = [
            line for line in done.stdout.decode(errors="replace").splitlines() if line.startswith("result:")
        ]
        errors += [line.removeprefix("result:") or None for line in lines]
        if len(errors) < len(jobs):
            errors.append(f"crashed with {done.returncode}: {done.stderr[-300:]}")
    return errors


def main():
    import tensorrt_rtx as trt

    messages = []

    class Logger(trt.ILogger):
        def log(self, severity, message):
            if severity <= trt.ILogger.ERROR:
                messages.append(message)

    logger = Logger()
    builder = trt.Builder(logger)
    for model, profiles in pickle.load(sys.stdin.buffer):
        messages.clear()
        network, config = builder.create_network(0), builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)
        parser = trt.OnnxParser(network, logger)
        parsed = parser.parse(model)
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        for ranges in profiles if parsed else ():
            profile = builder.create_optimization_profile()
            for tensor in inputs:
                give = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
                give(tensor.name, *ranges[tensor.name])
            config.add_optimization_profile(profile)
        built = parsed and builder.build_serialized_network(network, config) is not None
        print("result:" + ("" if built else repr(messages)), flush=True)


if __name__ == "__main__":
    main()
