# Written by `make generate`.
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: gpunodes.gpuallot.io
  spec:
    group: gpuallot.io
    scope: Cluster
    names:
      kind: GPUNode
      plural: gpunodes
      singular: gpunode
    versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                cards:
                  type: array
                  items:
                    type: object
                    properties:
                      uuid:
                        type: string
                        maxLength: 95
                        pattern: ^[A-Za-z0-9][A-Za-z0-9/._-]*$
                      model:
                        type: string
                        maxLength: 95
                      memoryMiB:
                        type: integer
                        minimum: 1
                        maximum: 2147483647
                      reservedMiB:
                        type: integer
                        minimum: 0
                        maximum: 2147483647
                      unified:
                        type: boolean
                      numa:
                        type: integer
                        minimum: 0
                        maximum: 2147483647
                      healthy:
                        type: boolean
                      fault:
                        type: string
                      minor:
                        type: integer
                        minimum: 0
                        maximum: 2147483647
                      pciAddress:
                        type: string
                        pattern: ^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$
                      place:
                        description: The way from a CPU down to a device. Only equality
                          of the names matters.
                        type: object
                        properties:
                          hostBridge:
                            type: string
                            pattern: ^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,62}$
                          switches:
                            type: array
                            items:
                              type: string
                              pattern: ^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,62}$
                            maxItems: 16
                          cpus:
                            type: string
                            maxLength: 255
                          linkSpeed:
                            type: string
                            maxLength: 255
                        required: []
                      nvswitchLinks:
                        type: integer
                        minimum: 0
                        maximum: 64
                      recovery:
                        type: string
                      foreignMiB:
                        type: integer
                        minimum: 0
                        maximum: 2147483647
                      cordon:
                        type: string
                      mig:
                        description: Where on its GPU a MIG instance is.
                        type: object
                        properties:
                          parent:
                            type: string
                            maxLength: 95
                            pattern: ^[A-Za-z0-9][A-Za-z0-9/._-]*$
                          profile:
                            type: string
                            pattern: ^(?:([1-9])c\.)?([1-9])g\.([0-9]{1,4})gb(?:[+-][a-z.]{0,7}[a-z])?$
                          gpuInstance:
                            type: integer
                            minimum: 0
                            maximum: 2147483647
                          computeInstance:
                            type: integer
                            minimum: 0
                            maximum: 2147483647
                          byProfile:
                            type: boolean
                          index:
                            type: integer
                            minimum: 0
                            maximum: 2147483647
                          engines:
                            description: A MIG instance's. All but the multiprocessors
                              belong to its whole GPU instance.
                            type: object
                            properties:
                              multiprocessors:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              copy:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              decoder:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              encoder:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              jpeg:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              ofa:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                            required: []
                          start:
                            type: integer
                            minimum: 0
                            maximum: 7
                          size:
                            type: integer
                            minimum: 0
                            maximum: 8
                          driverUuid:
                            type: string
                            maxLength: 95
                            pattern: ^[A-Za-z0-9][A-Za-z0-9/._-]*$
                        required:
                        - parent
                        - profile
                      memoryScaling:
                        type: number
                        minimum: 0.01
                        maximum: 100
                      computeScaling:
                        type: number
                        minimum: 0.01
                        maximum: 100
                      onDemand:
                        type: boolean
                      profiles:
                        type: array
                        items:
                          description: A kind of instance that a GPU can make, and
                            where.
                          type: object
                          properties:
                            name:
                              type: string
                              pattern: ^[1-9]g\.[0-9]{1,4}gb$
                            memoryMiB:
                              type: integer
                              minimum: 1
                              maximum: 2147483647
                            size:
                              type: integer
                              minimum: 1
                              maximum: 8
                            starts:
                              type: array
                              items:
                                type: integer
                                minimum: 0
                                maximum: 7
                              maxItems: 8
                              minItems: 1
                            engines:
                              description: A MIG instance's. All but the multiprocessors
                                belong to its whole GPU instance.
                              type: object
                              properties:
                                multiprocessors:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                copy:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                decoder:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                encoder:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                jpeg:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                ofa:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                              required: []
                          required:
                          - name
                          - memoryMiB
                          - size
                          - starts
                        maxItems: 16
                    required:
                    - uuid
                    - model
                    - memoryMiB
                  maxItems: 128
                nvlinks:
                  type: array
                  items:
                    type: object
                    properties:
                      cards:
                        type: array
                        items:
                          type: string
                          maxLength: 95
                          pattern: ^[A-Za-z0-9][A-Za-z0-9/._-]*$
                        maxItems: 2
                        minItems: 2
                      count:
                        type: integer
                        minimum: 1
                    required:
                    - cards
                driverVersion:
                  type: string
                sharesPerCard:
                  type: integer
                  minimum: 1
                  maximum: 256
                closed:
                  type: string
                leftovers:
                  type: array
                  items:
                    type: string
                pluginResources:
                  type: array
                  items:
                    type: string
                servesClaims:
                  type: boolean
                nics:
                  type: array
                  items:
                    type: object
                    properties:
                      pciAddress:
                        type: string
                        pattern: ^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$
                      label:
                        type: string
                        pattern: ^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,62}$
                      numa:
                        type: integer
                        minimum: 0
                        maximum: 2147483647
                      place:
                        description: The way from a CPU down to a device. Only equality
                          of the names matters.
                        type: object
                        properties:
                          hostBridge:
                            type: string
                            pattern: ^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,62}$
                          switches:
                            type: array
                            items:
                              type: string
                              pattern: ^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,62}$
                            maxItems: 16
                          cpus:
                            type: string
                            maxLength: 255
                          linkSpeed:
                            type: string
                            maxLength: 255
                        required: []
                      rdma:
                        type: array
                        items:
                          type: string
                          pattern: ^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,62}$
                      parent:
                        type: string
                        pattern: ^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$
                      interfaces:
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              type: string
                              pattern: ^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,62}$
                            addresses:
                              type: array
                              items:
                                type: string
                                maxLength: 255
                          required:
                          - name
                    required: []
                  maxItems: 256
                miswired:
                  type: string
                cordons:
                  type: object
                  additionalProperties:
                    type: string
                decider:
                  description: Who chooses a node's cards.
                  enum:
                  - kubelet
                  - scheduler
                  type: string
                migStrategy:
                  enum:
                  - mixed
                  - none
                  - single
                  type: string
                sharing:
                  type: array
                  items:
                    description: Replicas of each card of one resource, on a node
                      whose kubelet decides.
                    type: object
                    properties:
                      resource:
                        type: string
                      replicas:
                        type: integer
                      strategy:
                        type: string
                      renamed:
                        type: boolean
                    required:
                    - resource
                    - replicas
                    - strategy
                partitioned:
                  type: array
                  items:
                    type: object
                    properties:
                      uuid:
                        type: string
                        maxLength: 95
                        pattern: ^[A-Za-z0-9][A-Za-z0-9/._-]*$
                      model:
                        type: string
                        maxLength: 95
                      memoryMiB:
                        type: integer
                        minimum: 1
                        maximum: 2147483647
                      reservedMiB:
                        type: integer
                        minimum: 0
                        maximum: 2147483647
                      unified:
                        type: boolean
                      numa:
                        type: integer
                        minimum: 0
                        maximum: 2147483647
                      healthy:
                        type: boolean
                      fault:
                        type: string
                      minor:
                        type: integer
                        minimum: 0
                        maximum: 2147483647
                      pciAddress:
                        type: string
                        pattern: ^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$
                      place:
                        description: The way from a CPU down to a device. Only equality
                          of the names matters.
                        type: object
                        properties:
                          hostBridge:
                            type: string
                            pattern: ^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,62}$
                          switches:
                            type: array
                            items:
                              type: string
                              pattern: ^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,62}$
                            maxItems: 16
                          cpus:
                            type: string
                            maxLength: 255
                          linkSpeed:
                            type: string
                            maxLength: 255
                        required: []
                      nvswitchLinks:
                        type: integer
                        minimum: 0
                        maximum: 64
                      recovery:
                        type: string
                      foreignMiB:
                        type: integer
                        minimum: 0
                        maximum: 2147483647
                      cordon:
                        type: string
                      mig:
                        description: Where on its GPU a MIG instance is.
                        type: object
                        properties:
                          parent:
                            type: string
                            maxLength: 95
                            pattern: ^[A-Za-z0-9][A-Za-z0-9/._-]*$
                          profile:
                            type: string
                            pattern: ^(?:([1-9])c\.)?([1-9])g\.([0-9]{1,4})gb(?:[+-][a-z.]{0,7}[a-z])?$
                          gpuInstance:
                            type: integer
                            minimum: 0
                            maximum: 2147483647
                          computeInstance:
                            type: integer
                            minimum: 0
                            maximum: 2147483647
                          byProfile:
                            type: boolean
                          index:
                            type: integer
                            minimum: 0
                            maximum: 2147483647
                          engines:
                            description: A MIG instance's. All but the multiprocessors
                              belong to its whole GPU instance.
                            type: object
                            properties:
                              multiprocessors:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              copy:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              decoder:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              encoder:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              jpeg:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                              ofa:
                                type: integer
                                minimum: 0
                                maximum: 2147483647
                            required: []
                          start:
                            type: integer
                            minimum: 0
                            maximum: 7
                          size:
                            type: integer
                            minimum: 0
                            maximum: 8
                          driverUuid:
                            type: string
                            maxLength: 95
                            pattern: ^[A-Za-z0-9][A-Za-z0-9/._-]*$
                        required:
                        - parent
                        - profile
                      memoryScaling:
                        type: number
                        minimum: 0.01
                        maximum: 100
                      computeScaling:
                        type: number
                        minimum: 0.01
                        maximum: 100
                      onDemand:
                        type: boolean
                      profiles:
                        type: array
                        items:
                          description: A kind of instance that a GPU can make, and
                            where.
                          type: object
                          properties:
                            name:
                              type: string
                              pattern: ^[1-9]g\.[0-9]{1,4}gb$
                            memoryMiB:
                              type: integer
                              minimum: 1
                              maximum: 2147483647
                            size:
                              type: integer
                              minimum: 1
                              maximum: 8
                            starts:
                              type: array
                              items:
                                type: integer
                                minimum: 0
                                maximum: 7
                              maxItems: 8
                              minItems: 1
                            engines:
                              description: A MIG instance's. All but the multiprocessors
                                belong to its whole GPU instance.
                              type: object
                              properties:
                                multiprocessors:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                copy:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                decoder:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                encoder:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                jpeg:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                                ofa:
                                  type: integer
                                  minimum: 0
                                  maximum: 2147483647
                              required: []
                          required:
                          - name
                          - memoryMiB
                          - size
                          - starts
                        maxItems: 16
                    required:
                    - uuid
                    - model
                    - memoryMiB
                  maxItems: 128
              required: []
            status:
              description: Counts for `kubectl get`, whose columns can't count.
              type: object
              properties:
                cards:
                  type: integer
                healthy:
                  type: integer
                cordoned:
                  type: integer
              required: []
      additionalPrinterColumns:
      - name: Model
        type: string
        jsonPath: .spec.cards[0].model
      - name: MiB
        type: integer
        jsonPath: .spec.cards[0].memoryMiB
      - name: Cards
        type: integer
        jsonPath: .status.cards
      - name: Healthy
        type: integer
        jsonPath: .status.healthy
      - name: Cordoned
        type: integer
        jsonPath: .status.cordoned
      - name: Driver
        type: string
        jsonPath: .spec.driverVersion
      - name: Closed
        type: string
        jsonPath: .spec.closed
      - name: Age
        type: date
        jsonPath: .metadata.creationTimestamp
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: gpureports.gpuallot.io
  spec:
    group: gpuallot.io
    scope: Cluster
    names:
      kind: GPUReport
      plural: gpureports
      singular: gpureport
    versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                writtenAt:
                  type: string
                cards:
                  type: array
                  items:
                    type: object
                    properties:
                      uuid:
                        type: string
                      memoryMiB:
                        type: integer
                      compute:
                        type: integer
                      hostMiB:
                        type: integer
                      containers:
                        type: array
                        items:
                          type: object
                          properties:
                            namespace:
                              type: string
                            pod:
                              type: string
                            container:
                              type: string
                            memoryMiB:
                              type: integer
                            compute:
                              type: integer
                            ungranted:
                              type: boolean
                          required:
                          - namespace
                          - pod
                          - container
                    required:
                    - uuid
                findings:
                  type: array
                  items:
                    type: object
                    properties:
                      check:
                        type: string
                      level:
                        type: string
                      problem:
                        type: string
                      fix:
                        type: string
                    required:
                    - check
                    - level
                    - problem
                    - fix
                pods:
                  type: array
                  items:
                    description: One pod's time on its cards, with enough of the pod
                      to attribute it once it is deleted.
                    type: object
                    properties:
                      uid:
                        type: string
                      namespace:
                        type: string
                      name:
                        type: string
                      startedAt:
                        type: number
                      countedAt:
                        type: number
                      ended:
                        type: boolean
                      labels:
                        type: object
                        additionalProperties:
                          type: string
                      owner:
                        description: An entry of an object's `ownerReferences`.
                        type: object
                        properties:
                          kind:
                            type: string
                          uid:
                            type: string
                          controller:
                            type: boolean
                          name:
                            type: string
                          apiVersion:
                            type: string
                        required: []
                      held:
                        type: object
                        additionalProperties:
                          type: integer
                      seconds:
                        type: object
                        additionalProperties:
                          description: Time on cards. A share or a MIG instance counts
                            as its part of the GPU.
                          type: object
                          properties:
                            granted:
                              type: number
                            busy:
                              type: number
                            unmeasured:
                              type: number
                          required: []
                      idleSeconds:
                        type: number
                      containers:
                        type: object
                        additionalProperties:
                          description: 'What one container was granted of each of
                            its cards, and the most that it used of any.


                            A borrower''s use counts towards its lender, whose limits
                            it shares.'
                          type: object
                          properties:
                            cards:
                              type: integer
                            model:
                              type: string
                            cardMiB:
                              type: integer
                            grantedMiB:
                              type: integer
                            grantedCompute:
                              type: integer
                            whole:
                              type: boolean
                            peakMiB:
                              type: integer
                            computeSeconds:
                              type: array
                              items:
                                type: number
                            refusals:
                              type: integer
                            wantedMiB:
                              type: integer
                          required: []
                    required:
                    - uid
                    - namespace
                    - name
                    - startedAt
                    - countedAt
              required: []
      additionalPrinterColumns:
      - name: Written
        type: date
        jsonPath: .spec.writtenAt
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: queues.gpuallot.io
  spec:
    group: gpuallot.io
    scope: Cluster
    names:
      kind: Queue
      plural: queues
      singular: queue
      shortNames:
      - gpuqueue
      - gpuqueues
    versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              description: What a team is owed, and how it borrows.
              type: object
              properties:
                quota:
                  description: A quota or a limit, in cards. Fractions count to six
                    places.
                  type: object
                  properties:
                    cards:
                      type: number
                      minimum: 0
                      maximum: 1000000
                    models:
                      type: object
                      additionalProperties:
                        type: number
                        minimum: 0
                        maximum: 1000000
                      maxProperties: 32
                  required: []
                  x-kubernetes-validations:
                  - rule: has(self.cards) || has(self.models)
                    message: give cards, models or both
                namespaces:
                  type: array
                  items:
                    type: string
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                limit:
                  description: A quota or a limit, in cards. Fractions count to six
                    places.
                  type: object
                  properties:
                    cards:
                      type: number
                      minimum: 0
                      maximum: 1000000
                    models:
                      type: object
                      additionalProperties:
                        type: number
                        minimum: 0
                        maximum: 1000000
                      maxProperties: 32
                  required: []
                  x-kubernetes-validations:
                  - rule: has(self.cards) || has(self.models)
                    message: give cards, models or both
                weight:
                  type: number
                  minimum: 0.001
                  maximum: 1000000
                  x-kubernetes-validations:
                  - rule: self >= 0.001
                    message: must be at least 0.001
                parent:
                  type: string
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                minRunSeconds:
                  type: integer
                  minimum: 0
                  maximum: 2147483647
              required:
              - quota
              x-kubernetes-validations:
              - rule: '!has(self.limit) || !has(self.limit.cards) || !has(self.quota.cards)
                  || self.quota.cards <= self.limit.cards'
                message: limit.cards is under quota.cards
              - rule: '!has(self.limit) || !has(self.limit.cards) || !has(self.quota.models)
                  || self.quota.models.all(m, self.quota.models[m] <= self.limit.cards)'
                message: limit.cards is under a model's quota
              - rule: '!has(self.limit) || !has(self.limit.models) || !has(self.quota.models)
                  || self.quota.models.all(m, !(m in self.limit.models) || self.quota.models[m]
                  <= self.limit.models[m])'
                message: a model's limit is under its quota
            status:
              description: In cards. Each figure includes the queues below.
              type: object
              properties:
                quota:
                  type: number
                granted:
                  type: number
                borrowed:
                  type: number
                waiting:
                  type: integer
                history:
                  description: The mean of what a queue has held, in which older use
                    counts less.
                  type: object
                  properties:
                    cards:
                      type: number
                    at:
                      type: string
                  required:
                  - cards
                  - at
                conditions:
                  type: array
                  items:
                    description: An entry of a Queue's `status.conditions`.
                    type: object
                    properties:
                      type:
                        type: string
                      status:
                        type: string
                      reason:
                        type: string
                      message:
                        type: string
                      lastTransitionTime:
                        type: string
                    required:
                    - type
                    - status
              required: []
          required:
          - spec
          x-kubernetes-validations:
          - rule: size(self.metadata.name) <= 63
            message: a name over 63 characters fits in no pod's label
          - rule: '!has(self.spec.parent) || self.spec.parent != self.metadata.name'
            message: a queue can't be its own parent
      additionalPrinterColumns:
      - name: Parent
        type: string
        jsonPath: .spec.parent
      - name: Quota
        type: number
        jsonPath: .status.quota
      - name: Limit
        type: number
        jsonPath: .spec.limit.cards
      - name: Granted
        type: number
        jsonPath: .status.granted
      - name: Borrowed
        type: number
        jsonPath: .status.borrowed
      - name: Waiting
        type: integer
        jsonPath: .status.waiting
      - name: Valid
        type: string
        jsonPath: .status.conditions[?(@.type=="Valid")].status
      - name: Age
        type: date
        jsonPath: .metadata.creationTimestamp
      subresources:
        status: {}
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: gpuaccounts.gpuallot.io
  spec:
    group: gpuallot.io
    scope: Cluster
    names:
      kind: GPUAccount
      plural: gpuaccounts
      singular: gpuaccount
    versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              description: One part of the cluster's accounts. Only control writes
                it, and `gpuallot usage` reads it.
              type: object
              properties:
                version:
                  type: integer
                data:
                  type: string
                  format: byte
              required: []
      additionalPrinterColumns:
      - name: Version
        type: integer
        jsonPath: .spec.version
      - name: Age
        type: date
        jsonPath: .metadata.creationTimestamp
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: gpuusages.gpuallot.io
  spec:
    group: gpuallot.io
    scope: Namespaced
    names:
      kind: GPUUsage
      plural: gpuusages
      singular: gpuusage
    versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              description: A namespace's own use of cards. Only control writes it,
                and gpuallot's commands read it.
              type: object
              properties:
                version:
                  type: integer
                writtenAt:
                  type: string
                periods:
                  type: array
                  items:
                    type: string
                    format: byte
                use:
                  type: string
                  format: byte
              required: []
      additionalPrinterColumns:
      - name: Written
        type: date
        jsonPath: .spec.writtenAt
