#!/bin/sh
# Downloads the published CRDs of other projects into a directory, for FLAGSHIP_TEST_CRDS.
set -eu
[ $# -eq 1 ] || { echo "usage: fetch-crds.sh DIRECTORY" >&2; exit 2; }
mkdir -p "$1"

argocd=argoproj/argo-cd/v3.5.1/manifests/crds
gardener=gardener/gardener/b312835/example/seed-crds
acr=Azure/msi-acrpull/8ad7a99/config/helm/templates
fleet=rancher/fleet/3b2c622/charts/fleet-crd/templates/crds.yaml
while read -r name path; do
    curl --fail --silent --show-error --location --retry 3 --output "$1/$name.yaml" "https://raw.githubusercontent.com/$path"
done <<END
argocd-application $argocd/application-crd.yaml
argocd-applicationset $argocd/applicationset-crd.yaml
argocd-appproject $argocd/appproject-crd.yaml
gardener-cluster $gardener/10-crd-extensions.gardener.cloud_clusters.yaml
gardener-extension $gardener/10-crd-extensions.gardener.cloud_extensions.yaml
gardener-managedresource $gardener/10-crd-resources.gardener.cloud_managedresources.yaml
acrpull-v1beta1 $acr/msi-acrpull.microsoft.com_acrpullbindings.yaml
acrpull-v1beta2 $acr/acrpull.microsoft.com_acrpullbindings.yaml
fleet-all $fleet
fleet-cluster $fleet
capi-machine kubernetes-sigs/cluster-api/ae7ff04/core/config/crd/bases/cluster.x-k8s.io_machines.yaml
clusterprofile kubernetes-sigs/cluster-inventory-api/8375ac2/config/crd/bases/multicluster.x-k8s.io_clusterprofiles.yaml
END
