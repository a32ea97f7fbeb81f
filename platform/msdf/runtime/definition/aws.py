"""What AWS needs of a cluster file, and where Ray's defaults for it are unsafe."""

import re
from collections.abc import Iterator
from typing import Any

from msdf.runtime.definition.outline import Document


def has_gpus(node_config: Document) -> bool:
    return bool(re.match(r"(g|gr|p)\d", str(node_config.get("InstanceType"))))


def aws_faults(config: Document) -> Iterator[str]:
    provider = config["provider"]
    region = provider.get("region")
    if not region:
        yield "provider.region is missing. Give one, such as us-west-2."
    elif not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region):
        yield f"provider.region is '{region}', which is not a region such as us-west-2."
    else:
        for zone in provider.get("availability_zone", "").replace(",", " ").split():
            if not zone.startswith(region):
                yield f"provider.availability_zone has '{zone}', which is not in {region}."
    for rule in _mappings(provider.get("security_group", {}).get("IpPermissions")):
        for source in _mappings(rule.get("IpRanges")) + _mappings(rule.get("Ipv6Ranges")):
            if (addresses := str(source.get("CidrIp") or source.get("CidrIpv6"))).endswith("/0"):
                first, last = rule.get("FromPort", -1), rule.get("ToPort", -1)
                ports = "every port" if first == -1 else f"port {first}" if first == last else f"ports {first}-{last}"
                yield f"provider.security_group opens {ports} to the world ({addresses}). Use a tunnel."
    for name, node in config["available_node_types"].items():
        for fault in _node_faults(node["node_config"], node["resources"], name == config["head_node_type"]):
            yield f"Node type '{name}' {fault}"


def _node_faults(node: Document, resources: dict[str, int], is_head: bool) -> Iterator[str]:
    market = node.get("InstanceMarketOptions")
    if is_head and isinstance(market, dict) and market.get("MarketType") == "spot":
        yield "is the head and a spot instance. The driver and the studies are on it: make it on-demand."
    if "LaunchTemplate" in node:
        return  # the rest may be in the template, which only AWS can show
    if not node.get("InstanceType"):
        yield "has no InstanceType."
    elif resources.get("GPU") and re.match(r"[cmrt]\d", str(node["InstanceType"])):
        yield f"claims a GPU, and {node['InstanceType']} has none."
    if str(node.get("ImageId") or "").lower() in ("", "latest_dlami"):
        yield "has no ImageId, and Ray's default image (Ubuntu 18.04) is too old for torch."
    if not (node.get("SecurityGroupIds") or node.get("NetworkInterfaces")):
        yield "has no SecurityGroupIds, and the group that Ray would make opens SSH to the world (0.0.0.0/0)."


def _mappings(items: Any) -> list[Document]:
    """Ray's schema leaves the shape of AWS's own settings open."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
