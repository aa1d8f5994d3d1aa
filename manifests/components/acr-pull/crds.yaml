apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: acrpullbindings.msi-acrpull.microsoft.com
spec:
  group: msi-acrpull.microsoft.com
  scope: Namespaced
  names: {plural: acrpullbindings, singular: acrpullbinding, kind: AcrPullBinding}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Server, type: string, jsonPath: .spec.acrServer}
        - {name: Expires, type: string, jsonPath: .status.tokenExpirationTime}
        - {name: Error, type: string, jsonPath: .status.error}
      schema:
        openAPIV3Schema:
          type: object
          description: Keeps a pull secret on a ServiceAccount, from a managed identity. Blank fields take the configured defaults.
          properties:
            spec:
              type: object
              required: [acrServer]
              properties:
                acrServer: {type: string, description: "The registry's host, such as shop.azurecr.io."}
                scope: {type: string, description: "Such as repository:web:pull. Without one, the secret has all the identity's rights."}
                managedIdentityClientID: {type: string, description: Wins over the resource ID.}
                managedIdentityResourceID: {type: string}
                serviceAccountName: {type: string, description: "The account that gets the secret; `default` if blank."}
            status:
              type: object
              properties:
                lastTokenRefreshTime: {type: string, format: date-time}
                tokenExpirationTime: {type: string, format: date-time}
                error: {type: string}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: acrpullbindings.acrpull.microsoft.com
spec:
  group: acrpull.microsoft.com
  scope: Namespaced
  names: {plural: acrpullbindings, singular: acrpullbinding, kind: AcrPullBinding, shortNames: [apb, apbs]}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Server, type: string, jsonPath: .spec.acr.server}
        - {name: Expires, type: string, jsonPath: .status.tokenExpirationTime}
        - {name: Error, type: string, jsonPath: .status.error}
      schema:
        openAPIV3Schema:
          type: object
          description: Keeps a scoped pull secret on a ServiceAccount, from a managed or workload identity.
          properties:
            spec:
              type: object
              required: [acr, auth, serviceAccountName]
              properties:
                serviceAccountName: {type: string, description: The account that gets the secret.}
                acr:
                  type: object
                  required: [environment, scope, server]
                  x-kubernetes-validations:
                    - rule: has(self.cloudConfig) == (self.environment == 'AirgappedCloud')
                      message: set cloudConfig if, and only if, the environment is AirgappedCloud
                  properties:
                    server: {type: string, pattern: "^[A-Za-z0-9.-]+$", description: "The registry's host, with no scheme or port."}
                    scope: {type: string, minLength: 1, description: "Such as repository:web:pull; separate several by spaces."}
                    environment:
                      type: string
                      default: PublicCloud
                      enum: [PublicCloud, USGovernmentCloud, ChinaCloud, AirgappedCloud]
                    cloudConfig:
                      type: object
                      required: [entraAuthorityHost, resourceManagerAudience]
                      properties:
                        entraAuthorityHost: {type: string, minLength: 1}
                        resourceManagerAudience: {type: string, minLength: 1}
                auth:
                  type: object
                  x-kubernetes-validations:
                    - {rule: has(self.managedIdentity) != has(self.workloadIdentity), message: set either managedIdentity or workloadIdentity}
                  properties:
                    managedIdentity:
                      type: object
                      x-kubernetes-validations:
                        - {rule: has(self.clientID) != has(self.resourceID), message: set either clientID or resourceID}
                      properties:
                        clientID: {type: string}
                        resourceID: {type: string}
                    workloadIdentity:
                      type: object
                      required: [serviceAccountRef]
                      x-kubernetes-validations:
                        - {rule: has(self.clientID) == has(self.tenantID), message: clientID and tenantID go together}
                      properties:
                        serviceAccountRef: {type: string, description: The account whose token Entra trusts.}
                        clientID: {type: string, description: "Without it, the account's azure.workload.identity annotations count."}
                        tenantID: {type: string}
            status:
              type: object
              properties:
                lastTokenRefreshTime: {type: string, format: date-time}
                tokenExpirationTime: {type: string, format: date-time}
                error: {type: string}
