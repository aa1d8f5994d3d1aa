apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: memberclusters.flagship.dev
spec:
  group: flagship.dev
  names:
    categories:
    - flagship
    kind: MemberCluster
    plural: memberclusters
    singular: membercluster
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.kubernetesVersion
      name: Version
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.agent.version
      name: Agent
      priority: 1
      type: string
    - jsonPath: .spec.server
      name: Server
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .spec.suspended
      name: Suspended
      priority: 1
      type: boolean
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One cluster of the fleet.
        properties:
          spec:
            description: How the hub reaches one cluster of the fleet.
            properties:
              adminGroups:
                description: >-
                  The hub's groups that are cluster-admin on it. Left out, those that are on the
                  hub.
                items:
                  type: string
                nullable: true
                type: array
              agent:
                description: Declares that the cluster runs an agent.
                nullable: true
                properties:
                  enrolment:
                    description: >-
                      With this set, the agent logs in by a certificate from the hub and in no other
                      way. `flagship join --agent` writes it.
                    nullable: true
                    properties:
                      expires:
                        description: When the token ends if it has not been used.
                        format: date-time
                        type: string
                      id:
                        description: Random. Certificates carry it, so changing it revokes them.
                        pattern: ^[a-z0-9]{16,64}$
                        type: string
                      keyHash:
                        description: >-
                          The SHA-256 of the agent's public key, in hex. The principal sets it, which
                          uses the token up.
                        nullable: true
                        type: string
                      tokenHash:
                        description: The SHA-256 of the token's secret part, in hex.
                        type: string
                    required:
                    - expires
                    - id
                    - tokenHash
                    type: object
                  mode:
                    default: managed
                    description: >-
                      Whether Applications are written on the hub (managed) or on the member
                      (autonomous).
                    enum:
                    - managed
                    - autonomous
                    type: string
                type: object
              credentialProvider:
                description: >-
                  Gets the credential from a provider in the daemon's config. The Secret, if
                  there is one, gives only the CA.
                nullable: true
                properties:
                  cluster:
                    description: >-
                      What `{cluster}` stands for in the provider's arguments. Left out, the member's
                      name.
                    nullable: true
                    type: string
                  name:
                    description: A key of `members.credential_providers`.
                    type: string
                required:
                - name
                type: object
              identity:
                description: How callers' identities are presented to this cluster.
                nullable: true
                properties:
                  extras:
                    description: Keys of the caller's extra attributes to forward, such as `oid` for AKS.
                    items:
                      type: string
                    type: array
                  groups:
                    additionalProperties:
                      maxLength: 512
                      minLength: 1
                      type: string
                    description: >-
                      From a group's name on the hub to the name on this cluster, which may not start
                      with `system:`.
                    maxProperties: 1000
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        names may not be mapped into system:; map to another name and bind that on the
                        member
                      rule: self.all(name, !self[name].startsWith('system:'))
                  users:
                    additionalProperties:
                      maxLength: 512
                      minLength: 1
                      type: string
                    description: >-
                      From a user's name on the hub to the name on this cluster, which may not start
                      with `system:`.
                    maxProperties: 1000
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        names may not be mapped into system:; map to another name and bind that on the
                        member
                      rule: self.all(name, !self[name].startsWith('system:'))
                type: object
              secretRef:
                description: >-
                  A Secret in flagship's namespace with the keys `token` and `ca.crt`, or
                  `kubeconfig`.
                nullable: true
                properties:
                  name:
                    type: string
                required:
                - name
                type: object
              server:
                description: >-
                  The API server's URL, which may end in a path. Overrides the server of a
                  kubeconfig in the Secret.
                nullable: true
                type: string
              suspended:
                description: >-
                  Takes it out of every view and every reconciler's selection. /clusters/NAME
                  still reaches it.
                type: boolean
            type: object
            x-kubernetes-validations:
            - message: >-
                set secretRef, with server unless the Secret holds a kubeconfig; or server and
                credentialProvider; or agent alone
              rule: "has(self.secretRef) || (has(self.server) ? has(self.credentialProvider) : has(self.agent))"
          status:
            nullable: true
            properties:
              agent:
                description: The agent's connection, as the replica that holds or last held it saw it.
                nullable: true
                properties:
                  address:
                    default: ""
                    description: Where other replicas reach that one.
                    type: string
                  argocd:
                    default: false
                    description: The agent has synced Argo CD's objects, now or before.
                    type: boolean
                  connected:
                    default: false
                    type: boolean
                  connectedAt:
                    default: ""
                    description: When the last connection began.
                    type: string
                  orphanedApplications:
                    default: []
                    description: >-
                      Up to 20 Applications that the member has from the hub, but that the hub no
                      longer has for it.
                    items:
                      type: string
                    type: array
                  replica:
                    default: ""
                    type: string
                  tunnel:
                    default: false
                    description: The agent has offered a tunnel, now or before.
                    type: boolean
                  version:
                    default: ""
                    type: string
                type: object
              cluster:
                description: >-
                  Which cluster it was last seen to be. Of two members with the same UID, the
                  younger is a duplicate.
                nullable: true
                properties:
                  server:
                    description: Where that was read.
                    type: string
                  uid:
                    description: Of the namespace `kube-system`.
                    type: string
                required:
                - server
                - uid
                type: object
              conditions:
                default: []
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              kubernetesVersion:
                description: The version that the API server last reported.
                nullable: true
                type: string
              observedGeneration:
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: MemberCluster
        type: object
        x-kubernetes-validations:
        - message: "the name must be a DNS label: up to 63 lower-case letters, digits and dashes"
          rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterviews.flagship.dev
spec:
  group: flagship.dev
  names:
    categories:
    - flagship
    kind: ClusterView
    plural: clusterviews
    singular: clusterview
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.memberCount
      name: Members
      type: integer
    - jsonPath: .spec.names
      name: Names
      type: string
    - jsonPath: .spec.onMemberFailure
      name: On-Failure
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .spec.readOnly
      name: Read-Only
      priority: 1
      type: boolean
    - jsonPath: .spec.deny
      name: Deny
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A set of members that the proxy serves as one API server, at /views/NAME.
        properties:
          spec:
            description: Which members a view merges, and how.
            properties:
              deny:
                description: "Resources that are refused, whoever asks: `name` in every group, or `name.group`, perhaps with `/subresource`."
                items:
                  maxLength: 380
                  pattern: ^[a-z0-9][-a-z0-9]*(\.[-.a-z0-9]*)?(/[-a-z0-9]+)?$
                  type: string
                maxItems: 200
                type: array
              names:
                default: Plain
                description: |-
                  Qualified names every object `name@member`, so that clients can tell twins apart. QualifiedNamespaces does that
                  for namespaces and cluster-scoped objects only, so that one controller can run all members.
                enum:
                - Plain
                - Qualified
                - QualifiedNamespaces
                type: string
              onMemberFailure:
                default: Warn
                description: Warn leaves a failing member out and says so. Fail answers 503 instead.
                enum:
                - Warn
                - Fail
                type: string
              readOnly:
                description: Refuses writes, shells and proxies, whoever asks.
                type: boolean
              selector:
                default: {}
                description: Selects MemberClusters by their labels. Empty selects all of them.
                properties:
                  matchExpressions:
                    description: The requirements that its labels must meet.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: The labels that a member must have.
                    nullable: true
                    type: object
                type: object
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              memberCount:
                default: 0
                format: int64
                type: integer
              members:
                default: []
                description: The members that the selector matches and that are not suspended, in name order.
                items:
                  type: string
                type: array
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              unavailableMembers:
                default: []
                description: Those of the members that do not answer.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: ClusterView
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: accessgrants.flagship.dev
spec:
  group: flagship.dev
  names:
    categories:
    - flagship
    kind: AccessGrant
    plural: accessgrants
    singular: accessgrant
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.clusterRole
      name: Role
      type: string
    - jsonPath: .status.memberCount
      name: Members
      type: integer
    - jsonPath: .spec.expires
      name: Expires
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.namespaces
      name: Namespaces
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A role on the selected members, for users of the hub.
        properties:
          spec:
            description: Who gets which role, and where.
            properties:
              clusterRole:
                description: A ClusterRole on the members.
                maxLength: 253
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.:@]*$
                type: string
              expires:
                description: When it ends.
                format: date-time
                nullable: true
                type: string
              namespaces:
                description: The namespaces on each member. Left out, the grant is for the whole cluster.
                items:
                  pattern: ^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$
                  type: string
                maxItems: 100
                minItems: 1
                nullable: true
                type: array
              selector:
                default: {}
                description: Selects MemberClusters by their labels. Empty selects all of them.
                properties:
                  matchExpressions:
                    description: The requirements that its labels must meet.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: The labels that a member must have.
                    nullable: true
                    type: object
                type: object
              subjects:
                description: Users, groups and ServiceAccounts, as the hub knows them.
                items:
                  properties:
                    apiGroup:
                      description: Ignored, so that subjects can be copied from a RoleBinding.
                      nullable: true
                      type: string
                    kind:
                      enum:
                      - User
                      - Group
                      - ServiceAccount
                      type: string
                    name:
                      maxLength: 512
                      minLength: 1
                      type: string
                    namespace:
                      description: A ServiceAccount's namespace on the hub.
                      nullable: true
                      type: string
                  required:
                  - kind
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: a ServiceAccount needs a namespace, and no other kind has one
                    rule: has(self.__namespace__) == (self.kind == 'ServiceAccount')
                maxItems: 1000
                minItems: 1
                type: array
            required:
            - clusterRole
            - subjects
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              memberCount:
                default: 0
                format: int64
                type: integer
              members:
                default: []
                description: The members that the selector matches and that are not suspended, in name order.
                items:
                  type: string
                type: array
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              problems:
                default: []
                description: Each member that is not in step, and why.
                items:
                  properties:
                    member:
                      type: string
                    message:
                      type: string
                    namespaces:
                      description: With NamespaceNotFound, those that the member lacks.
                      items:
                        type: string
                      type: array
                    reason:
                      enum:
                      - RoleNotFound
                      - NamespaceNotFound
                      - Forbidden
                      - CannotImpersonate
                      - Unreachable
                      - Failed
                      type: string
                  required:
                  - member
                  - message
                  - reason
                  type: object
                type: array
            type: object
        required:
        - spec
        title: AccessGrant
        type: object
    served: true
    storage: true
    subresources:
      status: {}
