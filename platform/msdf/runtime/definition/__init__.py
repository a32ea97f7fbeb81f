"""Checks a cluster file without contacting anything: a file for `ray up`, or a KubeRay RayJob."""

from msdf.runtime.definition.check import check_definition

__all__ = ["check_definition"]
