apiVersion: v2
name: flagship-agent
description: The agent that dials a flagship hub, to tunnel and to sync Argo CD
type: application
# A release sets both.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">= 1.28.0-0"
