# RBAC cannot say which Secrets, tokens and fields. These confine flagship's accounts to what acr_pull needs.
#
# The other modules use the same accounts. Each is recognised by a right that only its role gives, and keeps the writes
# that this role allows.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: flagship-acr-pull-secrets}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: flagship
      expression: request.userInfo.username in ['system:serviceaccount:flagship-system:flagship', 'system:serviceaccount:flagship-system:flagship-hub']
  variables:
    - name: isPullSecret
      expression: >-
        [dyn(object), dyn(oldObject)].all(secret, secret == null || (secret.type == 'kubernetes.io/dockerconfigjson'
        && has(secret.metadata.ownerReferences) && secret.metadata.ownerReferences.exists(owner, owner.kind == 'AcrPullBinding')))
        && (oldObject != null || object.metadata.name.matches('^acr-pull-|-msi-acrpull-secret$'))
    - name: renewsToken
      expression: >-
        request.operation == 'UPDATE' && oldObject.metadata.?labels[?'resources.gardener.cloud/purpose'] == optional.of('token-requestor')
        && authorizer.group('flagship.dev').resource('memberclusters').check('watch').allowed()
    - name: isAgentsIdentity
      expression: request.name == 'flagship-agent-identity' && request.userInfo.username.split(':')[2] == request.namespace
    - name: isDaemonsNamespace
      expression: authorizer.group('coordination.k8s.io').resource('leases').namespace(request.namespace).check('update').allowed()
    - name: syncsArgoCd
      expression: authorizer.group('argoproj.io').resource('appprojects').namespace(request.namespace).check('create').allowed()
    - name: mintsTokens
      expression: >-
        request.operation != 'DELETE'
        && authorizer.group('').resource('serviceaccounts').namespace(request.namespace).check('create').allowed()
    - name: servesGardener
      expression: authorizer.group('extensions.gardener.cloud').resource('extensions').check('update').allowed()
  validations:
    - expression: >-
        variables.isPullSecret || variables.isAgentsIdentity || variables.isDaemonsNamespace || variables.renewsToken
        || variables.syncsArgoCd || variables.mintsTokens || variables.servesGardener
      message: flagship may write only the pull Secrets of AcrPullBindings here
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: flagship-acr-pull-secrets}
spec: {policyName: flagship-acr-pull-secrets, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: flagship-acr-pull-tokens}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [serviceaccounts/token], operations: [CREATE]}
  matchConditions:
    - name: flagship
      expression: request.userInfo.username in ['system:serviceaccount:flagship-system:flagship', 'system:serviceaccount:flagship-system:flagship-hub']
  variables:
    # This has to be acr_pull.token_audience.
    - name: hasAudience
      expression: object.spec.?audiences == optional.of(['api://AzureCRTokenExchange'])
    - name: isOwnToken
      expression: request.userInfo.username == 'system:serviceaccount:' + request.namespace + ':' + request.name
    - name: mintsTokens
      expression: authorizer.group('').resource('serviceaccounts').namespace(request.namespace).check('create').allowed()
    # For a role that gives only some accounts' tokens, which would look just like a part of acr_pull's.
    - name: isMarked
      expression: authorizer.group('flagship.dev').resource('tokens').namespace(request.namespace).name(request.name).check('mint').allowed()
  validations:
    - expression: variables.hasAudience || variables.isOwnToken || variables.mintsTokens || variables.isMarked
      message: flagship may ask only for tokens with the audience of acr_pull here
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: flagship-acr-pull-tokens}
spec: {policyName: flagship-acr-pull-tokens, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: flagship-acr-pull-accounts}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [serviceaccounts], operations: [UPDATE]}
  matchConditions:
    - name: flagship
      expression: request.userInfo.username in ['system:serviceaccount:flagship-system:flagship', 'system:serviceaccount:flagship-system:flagship-hub']
  variables:
    - name: othersEntries
      expression: >-
        [object, oldObject].map(account, account.?imagePullSecrets.orValue([]).map(entry, entry.?name.orValue(''))
        .filter(name, name != '' && !name.matches('^acr-pull-|-msi-acrpull-secret$')))
    - name: changesOnlyOwnEntries
      expression: >-
        sets.equivalent(variables.othersEntries[0], variables.othersEntries[1])
        && object.?secrets == oldObject.?secrets
        && object.?automountServiceAccountToken == oldObject.?automountServiceAccountToken
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
    - name: mintsTokens
      expression: authorizer.group('').resource('serviceaccounts').namespace(request.namespace).check('create').allowed()
  validations:
    - expression: variables.changesOnlyOwnEntries || variables.mintsTokens
      message: flagship may change only its own entries of imagePullSecrets here
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: flagship-acr-pull-accounts}
spec: {policyName: flagship-acr-pull-accounts, validationActions: [Deny]}
