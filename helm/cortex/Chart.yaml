apiVersion: v2
name: cortex
description: The Cortex Worker API and workers, autoscaled on queue demand
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
