# Replace this file from your own kustomization. Components set their keys through variables, which win over it.
log: {level: info}
