"""Builds a model, links it into a C program, and runs that in an empty environment."""

import math
import subprocess
from pathlib import Path

import numpy as np

from lowfp_compiler.formats.catalog import dtype_of
from lowfp_compiler.shapes.spec import Role

FIXTURES = Path(__file__).with_name("fixtures")
# The oldest core that qemu has for each target, so that an instruction too many is a crash.
ARM_CPUS = {"aarch64": "cortex-a72", "aarch64-dotprod": "neoverse-n1", "aarch64-i8mm": "max"}


class CProgram:
    """`launcher` is a command to run it under, such as an emulator."""

    def __init__(self, model, folder, launcher=()):
        self.folder, self.launcher, self.signature = folder, list(launcher), model._graph.signature
        model.build(folder, "model")
        compiler, options = "cc", ["-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-lm"]
        if (target := model.compilation.target).name in ARM_CPUS and not target.runs_here:
            compiler, options = "aarch64-linux-gnu-gcc", [*options, "-static"]
            self.launcher = self.launcher or ["/usr/bin/qemu-aarch64", "-cpu", ARM_CPUS[target.name]]
        sources = FIXTURES / "run_model.c", folder / "model.o"
        subprocess.run([compiler, f"-I{folder}", *sources, *options, "-o", folder / "run"], check=True)

    def write_calls(self, calls):
        with open(self.folder / "calls", "wb") as file:
            for feeds in calls:
                for port in self.signature.inputs:
                    if port.role != Role.STATE:
                        x = np.asarray(feeds[port.name])
                        file.write(np.array([x.ndim, *x.shape, x.nbytes], np.int64).tobytes() + x.tobytes())

    def start(self, *arguments):
        with open(self.folder / "calls", "rb") as calls:
            command = [*self.launcher, self.folder / "run", self.folder / "model.weights", *map(str, arguments)]
            return subprocess.run(command, stdin=calls, capture_output=True, env={}, cwd="/")

    def run(self, *calls, threads=2):
        """The outputs of each call. States carry over from one to the next."""
        self.write_calls(calls)
        done, found, position = self.start(threads), [], 0
        assert done.returncode == 0, (done.returncode, done.stderr)
        for _ in calls:
            found.append(outputs := {})
            for port in self.signature.outputs:
                if port.role != Role.STATE:
                    shape = np.frombuffer(done.stdout, np.int64, port.spec.rank, position)
                    values = np.frombuffer(
                        done.stdout, dtype_of(port.spec.element), math.prod(shape), position + shape.nbytes
                    )
                    outputs[port.name], position = values.reshape(shape), position + shape.nbytes + values.nbytes
        assert position == len(done.stdout)
        return found

    def failure(self, *calls):
        """The status and the message."""
        self.write_calls(calls)
        done = self.start(2)
        return done.returncode, done.stderr.decode()
