"""A build whose jobs run in containers, as Buildkite's three container plugins start them.

With BUILDKITE_PLUGIN_CHECKOUTS set to a folder that holds clones named docker and docker-compose,
those plugins' real scripts run in place of the imitations here.
"""

import os
import shutil
import sys
from pathlib import Path

from support.fake_agent_build import AGENT_STATE, Build

_REAL = os.environ.get("BUILDKITE_PLUGIN_CHECKOUTS")
_AGENT = ("BUILDKITE_JOB_ID", "BUILDKITE_AGENT_ACCESS_TOKEN")
_LABELS = ("PIPELINE_NAME", "PIPELINE_SLUG", "BUILD_NUMBER", "LABEL", "STEP_KEY")
_LABELS += ("AGENT_NAME", "AGENT_ID")


def bake(project, name="tests"):
    """Make an image of the project as it is now, without git's files."""
    image = project.scratch / "images" / name
    shutil.copytree(project.root, image, ignore=shutil.ignore_patterns(".git"))
    return image


class ContainerBuild(Build):
    def __init__(self, *arguments, **variables):
        super().__init__(*arguments, **variables)
        self._command("agent/docker", sys.executable, Path(__file__).with_name("fake_docker.py"))

    def _launch(self, step, job, checkout):
        if "plugins" not in step:
            return super()._launch(step, job, checkout)
        [(source, config)] = step["plugins"][0].items()
        plugin, scratch = source.partition("#")[0], self._project.scratch
        env = self._on_the_host(job) | job | {"FAKE_AGENT_STATE": " ".join(AGENT_STATE)}
        env |= {"FAKE_IMAGES": str(scratch / "images"), "FAKE_HOST": str(scratch / "host")}
        if plugin == "kubernetes":
            options, image = self._pod(config["podSpec"], job, checkout)
        elif _REAL:
            return self._real_plugin(plugin, config, step["command"], job, env)
        else:
            options, image = self._docker(plugin == "docker", config, job, checkout)
        return ["docker", "run", *options, image, "/bin/sh", "-e", "-c", step["command"]], env

    def _with_agent(self):
        return ["-v", f"{self.state}/agent/buildkite-agent:/usr/bin/buildkite-agent"]

    def _docker(self, is_plain, config, job, checkout):
        options = ["--init"] * is_plain
        if config.get("mount-checkout", is_plain):
            workdir = config.get("workdir", "/workdir")
            options += ["-v", f"{checkout}:{workdir}", "--workdir", workdir]
        for volume in config.get("volumes", ()):
            options += ["-v", volume.replace("./", f"{checkout}/", 1)]
        names = [*config.get("environment", ()), *config.get("env", ())]
        if config.get("propagate-environment"):
            names += [name for name in job if name not in _AGENT]
        if config.get("mount-buildkite-agent"):
            options, names = options + self._with_agent(), [*names, *_AGENT]
        image = config["image" if is_plain else "run"]
        return options + [f"--env={name}" for name in names], image

    def _pod(self, pod, job, checkout):
        [container] = pod["containers"]
        options = ["--init", "-v", f"{checkout}:/workspace/build", "--workdir", "/workspace/build"]
        claims = {
            v["name"]: v["persistentVolumeClaim"]["claimName"] for v in pod.get("volumes", ())
        }
        for mount in container.get("volumeMounts", ()):
            options += ["-v", f"/claims/{claims[mount['name']]}:{mount['mountPath']}"]
        return options + self._with_agent() + [f"--env={name}" for name in job], container["image"]

    def _real_plugin(self, plugin, config, command, job, env):
        file = self.state / f"variables-{len(self.jobs)}"
        file.write_text("".join(f"{name}=\n" for name in job if name not in _AGENT))
        env |= {f"BUILDKITE_{name}": "1" for name in _LABELS}
        env |= {"BUILDKITE_COMMAND": command, "BUILDKITE_ENV_FILE": str(file)}
        for key, value in config.items():
            name = f"BUILDKITE_PLUGIN_{plugin}_{key}".upper().replace("-", "_")
            if isinstance(value, list):
                env |= {f"{name}_{at}": each for at, each in enumerate(value)}
            else:
                env[name] = str(value).lower() if isinstance(value, bool) else value
        return ["bash", f"{_REAL}/{plugin}/hooks/command"], env
