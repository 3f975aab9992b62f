{{- if and (ne .Values.mode "runtime") (ne (include "kserve-llm.knative" .) "grpc") }}
apiVersion: v1
kind: Pod
metadata:
  # It has none of the release's labels, which would put it behind the Service.
  name: {{ .Release.Name }}-test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- with .Values.podSecurityContext }}
  securityContext: {{ toJson . }}
  {{- end }}
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  containers:
    - name: generate
      image: {{ include "kserve-llm.image" . | quote }}
      imagePullPolicy: {{ .Values.imagePullPolicy }}
      securityContext: {{- include "kserve-llm.securityContext" . | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: 500m, memory: 128Mi}
      env:
        - {name: URL, value: "http://{{ include "kserve-llm.service" . }}.{{ .Release.Namespace }}.svc"}
        {{- if .Values.apiKeys.secret }}
        {{- include "kserve-llm.secretEnv" (dict "name" "API_KEYS" "from" .Values.apiKeys) | nindent 8 }}
        {{- else if (.Values.tenants).secret }}
        {{- include "kserve-llm.secretEnv" (dict "name" "TENANTS" "from" .Values.tenants) | nindent 8 }}
        {{- end }}
      command:
        - python
        - -c
        - |
          import os
          import httpx
          from kserve_llm.client import Client
          from kserve_llm.service.tenants.file import parse_tenants

          text = os.environ.get("API_KEYS", "").lstrip("\ufeff")
          {{- if .Values.apiKeys.asFile }}
          keys = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
          {{- else }}
          keys = text.replace(",", " ").split()
          {{- end }}
          if "TENANTS" in os.environ:
              keys = [*parse_tenants(os.environ["TENANTS"])]
          url, name, key = os.environ["URL"], {{ quote .Release.Name }}, keys[0] if keys else None
          http = httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"} if key else {}, timeout=600)
          if http.get(f"/v2/models/{name}").raise_for_status().json()["outputs"][0]["name"] == "output-0":
              # It embeds, reranks or classifies.
              print(http.post(f"/v1/models/{name}:predict", json={"instances": ["Hello"]}).raise_for_status().text[:200])
          else:
              client = Client(url, name, api_key=key)
              print(repr(client.generate("The capital of France is", max_tokens=8, temperature=0).text))
{{- end }}
