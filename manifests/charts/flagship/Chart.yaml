apiVersion: v2
name: flagship
description: One daemon to reach, read and keep credentialed a fleet of Kubernetes clusters
type: application
# A release sets both.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">= 1.28.0-0"
